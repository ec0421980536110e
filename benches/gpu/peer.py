"""Sets Deltafin against llama.cpp on a GPU, with the K3 slice in VRAM. Prints lines of JSON.

The two take turns, and ratios are taken round by round.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

PROMPTS = (512, 4096, 20000)
CONTEXTS = (512, 20000)

Rates = dict[str, float]


def output(*command: object) -> str:
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def ours(gpu_bench: Path, checkpoint: Path) -> Rates:
    rates = {}
    for line in map(json.loads, output(gpu_bench, "slice", checkpoint).splitlines()):
        rates[f"prompt of {line['prompt']}"] = line["prompt_tok_s"]
        if line["prompt"] in CONTEXTS:
            rates[f"decode after {line['prompt']}"] = line["decode_tok_s"]
    return rates


def theirs(llama_bench: Path, gguf: Path) -> Rates:
    common = (llama_bench, "-m", gguf, "-ngl", 99, "-b", 4096, "-ub", 4096, "-r", 2, "-o", "json")
    prompts = json.loads(output(*common, "-n", 0, "-p", ",".join(map(str, PROMPTS))))
    decodes = json.loads(output(*common, "-p", 0, "-n", 32, "-d", ",".join(map(str, CONTEXTS))))
    # Like ours, the rate is that of the second request.
    rates = {f"prompt of {test['n_prompt']}": test["samples_ts"][-1] for test in prompts}
    return rates | {f"decode after {test['n_depth']}": test["samples_ts"][-1] for test in decodes}


def spread(values: list[float]) -> Rates:
    return {"median": round(statistics.median(values), 2), "min": round(min(values), 2), "max": round(max(values), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("gpu_bench", "checkpoint", "llama_bench", "gguf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [(ours(args.gpu_bench, args.checkpoint), theirs(args.llama_bench, args.gguf)) for _ in range(args.rounds)]
    for name in rounds[0][0]:
        line = {
            "name": name,
            "deltafin_tok_s": spread([a[name] for a, _ in rounds]),
            "llama_cpp_tok_s": spread([b[name] for _, b in rounds]),
            "ratio": spread([a[name] / b[name] for a, b in rounds]),
            "rounds": args.rounds,
        }
        print(json.dumps(line))


if __name__ == "__main__":
    main()
