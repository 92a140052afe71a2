"""The public names for reading a trace. The code is in `radixkv.traces`."""

from radixkv.traces.lines import TraceError
from radixkv.traces.reader import Trace, parse_trace, read_trace
from radixkv.traces.request import TraceRequest

__all__ = ["Trace", "TraceError", "TraceRequest", "parse_trace", "read_trace"]
