"""The earlier name of `backend.BackendError`, which the harness still imports."""

from radixkv.store.remote.backend import BackendError as ServerError

__all__ = ["ServerError"]
