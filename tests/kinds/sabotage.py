"""Damages what a server restores from a store, after the checksums have passed it."""

SCRIPT = """
import ctypes, os, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "radixkv.cache.manager":
            return None
        sys.meta_path.remove(self)
        from radixkv.cache.restore import Restorer
        complete = Restorer._complete_read

        def damaging(restorer, read, *args):
            if os.path.exists(os.environ["SABOTAGE_SWITCH"]):
                host = restorer._host
                for name, slots in (read.point_slots or read.slots).items():
                    spans = host.sets[name].spans
                    columns = slice(None) if read.point_slots else slice(-1, None)  # the last sidecar
                    for row in host.sets[name].addresses(slots):
                        for address, size in zip(row[columns].tolist(), spans.sizes[columns].tolist()):
                            ctypes.memset(address, 0, size)
            complete(restorer, read, *args)

        Restorer._complete_read = damaging

sys.meta_path.insert(0, Finder())
"""


class Sabotage:
    """While it is entered, a server that was given `env` zeroes each restored window, state or index."""

    def __init__(self, folder, python_path=""):
        (folder / "sitecustomize.py").write_text(SCRIPT)
        self._switch = folder / "on"
        self.env = {"PYTHONPATH": f"{folder}:{python_path}".rstrip(":"), "SABOTAGE_SWITCH": str(self._switch)}

    def __enter__(self):
        self._switch.touch()

    def __exit__(self, *exception):
        self._switch.unlink()
