"""Time calls on the current CUDA device, with CUDA events."""

import math
from importlib import import_module
from typing import Any

from .._files import UserError
from .timing import Call

GRAPH_CALL_COUNT = 64  # a replay then takes far longer on the device than its launch on the host


def has_gpu() -> bool:
    from fastact_kernels.cuda.device import describe_current_gpu

    return not describe_current_gpu().startswith("none")


class GraphReplay:
    """Launches a CUDA graph of `GRAPH_CALL_COUNT` calls, and keeps their operands alive."""

    def __init__(self, graph: Any, captured_call: Call) -> None:
        self._graph, self._captured_call = graph, captured_call

    def __call__(self) -> None:
        self._graph.launch()


class GpuTimer:
    def __init__(self) -> None:
        from fastact_kernels.cuda.device import describe_current_gpu

        self.name = describe_current_gpu()
        if not has_gpu():
            raise UserError(f"--device cuda needs a GPU, but found {self.name}; use --device cpu")
        self._cupy = import_module("cupy")
        self.l2_bytes: int = self._cupy.cuda.Device().attributes["L2CacheSize"]
        self.copy_to_device = self._cupy.asarray
        self._capture_stream = self._cupy.cuda.Stream(non_blocking=True)
        self._graph_memory_pool: Any = None

    def make_copy_call(self, source: Any, destination: Any) -> Call:
        """The driver's memcpy: an upper bound on the bandwidth of a memory-bound kernel."""
        return lambda: destination.data.copy_from_device_async(source.data, source.nbytes)

    def capture_graph(self, call: Call) -> GraphReplay:
        """A kernel on data in L2 is faster than its launch from Python, which a graph omits."""
        cuda, stream = self._cupy.cuda, self._capture_stream
        # A replay writes to temporaries that `call` has freed, so no array may reuse their memory.
        self._graph_memory_pool = self._graph_memory_pool or cuda.MemoryPool()
        cuda.Device().synchronize()  # the inputs were written on another stream
        with stream, cuda.using_allocator(self._graph_memory_pool.malloc):
            call()  # compiles the kernel, and fills the memory pool
            stream.synchronize()
            stream.begin_capture()
            try:
                for _ in range(GRAPH_CALL_COUNT):
                    call()
            finally:
                graph = stream.end_capture()
        return GraphReplay(graph, call)

    def time_calls(self, call: Call, repeat_count: int) -> float:
        """For a `GraphReplay`, `repeat_count` counts the captured calls, and not the replays."""
        calls_per_launch = GRAPH_CALL_COUNT if isinstance(call, GraphReplay) else 1
        launch_count, cuda = math.ceil(repeat_count / calls_per_launch), self._cupy.cuda
        start, end = cuda.Event(), cuda.Event()
        call()  # keeps the device busy while the first timed launch is prepared
        start.record()
        for _ in range(launch_count):
            call()
        end.record()
        end.synchronize()
        seconds = float(cuda.get_elapsed_time(start, end)) / 1000
        return seconds * repeat_count / (launch_count * calls_per_launch)
