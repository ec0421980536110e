"""The GPU's memory bandwidth and PyTorch's matmuls, as lines of JSON."""

import json
import statistics
from collections.abc import Callable

import torch


def report(name: str, run: Callable[[int], object], moved: int = 0, flops: int = 0, calls: int = 40) -> None:
    times = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for call in range(calls):
            run(call)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    times = [round(time, 3) for time in times[1:]]
    median = statistics.median(times)
    line: dict[str, object] = {
        "name": name,
        "us": {"median": median, "min": min(times), "max": max(times), "runs": len(times)},
    }
    if moved:
        line["gb_s"] = round(moved / median / 1e3, 1)
    if flops:
        line["tflop_s"] = round(flops / median / 1e6, 1)
    print(json.dumps(line))


source = torch.randn(1 << 29, device="cuda")
target = torch.empty_like(source)
report("memory bandwidth: a copy, read and written", lambda _: target.copy_(source), 2 * source.nbytes, calls=5)


def one_row(rows: int, cols: int) -> None:
    copies = [torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    x = torch.randn(1, cols, device="cuda", dtype=torch.bfloat16)
    name = f"PyTorch {torch.__version__} bf16 {rows}x{cols}, 1 rows"
    report(name, lambda call: torch.nn.functional.linear(x, copies[call % 4]), copies[0].nbytes)


for rows, cols in [(49152, 7168), (12288, 7168), (98304, 3584)]:
    one_row(rows, cols)
w, x = torch.randn(12288, 7168, device="cuda"), torch.randn(1024, 7168, device="cuda")
report(
    "PyTorch f32 12288x7168, 1024 rows", lambda _: torch.nn.functional.linear(x, w), flops=2 * 1024 * w.numel(), calls=5
)
