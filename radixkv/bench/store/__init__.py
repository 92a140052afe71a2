"""`radixkv bench store`: our store beside the raw disk and its peers, and what its index costs."""

from radixkv.bench.store.cli import command
from radixkv.bench.store.common import flush_files, folder_option, scratch_folder

__all__ = ["command", "flush_files", "folder_option", "scratch_folder"]
