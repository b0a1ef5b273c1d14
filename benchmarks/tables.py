"""The tables of docs/performance.md and the README, as Markdown. Each public function makes one marked section."""

import re
import statistics

from benchmarks import recorded
from benchmarks.markdown import LOSS, duration, grid, number, table

_AWKWARD_JOBS = re.compile(r"(half the columns|transposed|swizzled), large$")
_FORMATS = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
    "int8": "int8",
    "int4": "int4",
}
_SCHEMES = ("mxfp8", "mxfp4", "nvfp4", "fp8_channel", "fp8_block", "int8_channel", "int4_group")
_OPTIONS = {
    "quantize mxfp4, best": '`rule="best"`, quantize mxfp4',
    "quantize nvfp4, best": '`rule="best"`, quantize nvfp4',
    "quantize int4_group, best": '`rule="best"`, quantize int4_group',
    "bf16 to e4m3, stochastic": "stochastic rounding, bf16 to e4m3",
    "quantize nvfp4, stochastic": "stochastic rounding, quantize nvfp4",
    "e4m3 to bf16, without out": "no `out`, e4m3 to bf16",
    "quantize nvfp4, width 4097": "rows of 4097, quantize nvfp4",
    "dequantize nvfp4, width 4097": "rows of 4097, dequantize nvfp4",
    "quantize nvfp4, width 101": "rows of 101, quantize nvfp4",
    "dequantize nvfp4, width 101": "rows of 101, dequantize nvfp4",
    "quantize e4m3 in (32, 1)": "blocks of 32 x 1, quantize mxfp8",
    "dequantize e4m3 in (32, 1)": "blocks of 32 x 1, dequantize mxfp8",
    "quantize e4m3 in (1, 24)": "blocks of 1 x 24, quantize mxfp8",
    "dequantize e4m3 in (1, 24)": "blocks of 1 x 24, dequantize mxfp8",
    "quantize nvfp4, subnormal data": "subnormal values, quantize nvfp4",
    "dequantize nvfp4, subnormal data": "subnormal values, dequantize nvfp4",
}
_FIRST_CALLS = {
    "first call: import": "`import narrowcast`, after NumPy",
    "first call: cast, loading the compiler": "the first `cast`, which loads the compiler",
    "first call: encode": "then the first `encode`",
    "first call: quantize mxfp4": "then the first `quantize` to mxfp4",
    "first call: quantize nvfp4, best": 'then the first `quantize` to nvfp4 with `rule="best"`',
}
_CHECKPOINTS = {
    "model": "SmolLM2-135M-Instruct, 269 MB",
    "tenfold": "the same ten times over, 2.7 GB",
    "tensor": "one tensor of 2 GiB",
    "row": "one row of 2^28 values",
    "many": "70,272 tiny matrices in 61 shards",
}
_CHECKPOINT_JOBS = {
    "compressed-tensors, nvfp4": "compressed-tensors, to NVFP4",
    "compressed-tensors, only imported": "only importing compressed-tensors",
    "cp and sync": "`cp` and `sync`",
    "NumPy and LLVM, only imported": "only importing NumPy and LLVM",
    "nvfp4 of one tiny matrix": "only starting: `--to nvfp4` of one tiny matrix",
    "a copy in Python": "copying each tensor in plain Python",
    "nvfp4 back to bf16": "`--to bf16`, from NVFP4",
}


def _beside(seconds, peer, peer_seconds):
    speed = peer_seconds / seconds
    text = f"{duration(seconds)}, {number(speed)}x {peer}"
    return f"**{text}**" if speed < LOSS else text


def _beside_the_fastest_peer(row):
    if not row["peers"]:
        return duration(row["seconds"])
    return _beside(row["seconds"], *recorded.fastest_peer(row))


def _by_machine(heading, suite, titles, cell, without=None):
    """A line for each row name in `titles`, and a column for each machine that timed any of them."""
    machines = {
        machine: title
        for machine, title in recorded.machines().items()
        if machine != without and any(recorded.find(suite, machine, name) for name in titles)
    }
    lines = []
    for name, title in titles.items():
        rows = [recorded.find(suite, machine, name) for machine in machines]
        lines.append([title, *(cell(row) if row else "not timed" for row in rows)])
    return table([heading, *machines.values()], lines)


def _job_names():
    """Every job with a peer, in the order of the machine that timed the most of them."""
    rows = recorded.rows("peers")
    machines = [row["machine"] for row in rows]
    rows.sort(key=lambda row: -machines.count(row["machine"]))
    return list(dict.fromkeys(row["name"] for row in rows))


def large_job_names():
    return [name for name in _job_names() if name.endswith(", large") and not _AWKWARD_JOBS.search(name)]


def _against_peers(names):
    titles = {name: name.removesuffix(", large") for name in names}
    return _by_machine("Job", "peers", titles, _beside_the_fastest_peer)


def large_arrays():
    return _against_peers(large_job_names())


def awkward_arrays():
    return _against_peers(filter(_AWKWARD_JOBS.search, _job_names()))


def smaller_arrays():
    return _against_peers(name for name in _job_names() if not name.endswith(", large"))


def small_tensors():
    names = [row["name"] for row in recorded.rows("small") if row["name"].startswith("torch: ")]
    titles = {name: name.removeprefix("torch: ") for name in names}
    return _by_machine(
        "A torch tensor of 4096 values",
        "small",
        titles,
        lambda row: _beside(row["seconds"], "torch", row["peer_seconds"]),
    )


def cuda_graphs():
    lines = [
        [row["name"].removeprefix("in a graph: "), duration(row["ordinary_seconds"]), duration(row["seconds"])]
        for row in recorded.rows("small")
        if row["name"].startswith("in a graph: ")
    ]
    return table(["Job", "Called from Python", "Replayed in a CUDA graph"], lines)


def _copy_rate(machine):
    return statistics.median(row["copy"] for row in recorded.rows("shares") if row["machine"] == machine)


def copy_shares():
    jobs = {f"encode / decode {short}": [f"bf16 to {name}", f"{name} to bf16"] for short, name in _FORMATS.items()}
    jobs |= {f"quantize / dequantize {name}": [f"quantize {name}", f"dequantize {name}"] for name in _SCHEMES}
    jobs["fake_quantize mxfp4"] = ["fake_quantize mxfp4"]
    jobs["`@nc.kernel`: decode, multiply, add, encode"] = ["user kernel: decode, multiply, add, encode"]
    jobs["for comparison: only touching fresh pages"] = ["limit: the system zeroing fresh pages"]
    machines = recorded.machines()

    def cell(machine, names):
        rows = [recorded.find("shares", machine, name) for name in names]
        return " / ".join(_share(row) for row in rows if row)

    lines = [["the copy rate", *(f"{_copy_rate(machine) / 1e9:.0f} GB/s" for machine in machines)]]
    lines += [[title, *(cell(machine, names) for machine in machines)] for title, names in jobs.items()]
    return table(["Job", *machines.values()], lines)


def _share(row):
    return f"{row['value']:.0%}"


def _names(suite):
    """Those of the suite's jobs, without its limits."""
    return list(dict.fromkeys(row["name"] for row in recorded.rows(suite) if not row["name"].startswith("limit: ")))


def _gpu():
    return next(iter(recorded.machines()))


def views():
    """A row's name is a job, a comma, and what is special about its input or result."""
    cells = {tuple(name.split(", ")): _share(recorded.find("views", _gpu(), name)) for name in _names("views")}
    return grid(f"Share of the copy rate, {_gpu()}", cells)


def views_on_a_cpu():
    names = [row["name"] for row in recorded.rows("views") if row["machine"] != _gpu()]
    return _by_machine("Share of the copy rate", "views", {name: name for name in names}, _share, without=_gpu())


def fused_kernels():
    return _by_machine("Share of the copy rate", "fused", {name: name for name in _names("fused")}, _share)


def within_the_cache():
    """Each job's share of the copy rate on a large array, and then on one that stays in the cache."""
    cells = {}
    for machine, title in recorded.machines().items():
        for suite in ("shares", "views", "fused"):
            for row in recorded.rows(suite):
                match = re.fullmatch("limit: (.*?),? within the cache", row["name"])
                if match and row["machine"] == machine:
                    cells[match[1], title] = f"{_share(recorded.find(suite, machine, match[1]))} / {_share(row)}"
    return grid("Large / within the cache", cells)


def _activations():
    """Each row with the three parts of its name: how it was timed, the job, and the number of rows."""
    for row in recorded.rows("activations"):
        yield row, *re.fullmatch(r"(.+?): (.+), (\d+) x 4096", row["name"]).groups()


def _microseconds_beside_the_peer(row):
    return f"{number(row['seconds'] * 1e6)} / {number(row['peer_seconds'] * 1e6)}"


def _fused_activations(clock):
    cells = {}
    for row, timed, job, count in _activations():
        if timed == clock and not job.startswith("quantize"):
            text = _microseconds_beside_the_peer(row)
            cells[job, "1 row" if count == "1" else f"{count} rows"] = (
                f"**{text}**" if 1 / row["value"] < LOSS else text
            )
    return grid(f"µs {clock}: narrowcast / compiled torch", cells)


def activations_in_a_graph():
    return _fused_activations("in a graph")


def activations_from_python():
    return _fused_activations("from Python")


def small_quantize():
    cells = {}
    for row, clock, job, _ in _activations():
        if job.startswith("quantize") and not job.endswith("comfy-kitchen"):
            title = job.removeprefix("quantize ").removesuffix(", into out")
            column = f"{clock}, into `out`" if job.endswith("into out") else clock
            cells[title, column] = _microseconds_beside_the_peer(row)
    return grid("µs for 64 x 4096: `quantize` / torch's FP8 cast", cells)


def small_swizzled():
    cells = {
        (job.removesuffix(", beside comfy-kitchen"), clock): _microseconds_beside_the_peer(row)
        for row, clock, job, _ in _activations()
        if job.endswith("comfy-kitchen")
    }
    return grid("µs for 64 x 4096: narrowcast / comfy-kitchen", cells)


def h200():
    """The H200 is another machine, so that its run is a file of its own."""
    file = recorded.read("h200")
    rows = [row for row in file["rows"] if not row["name"].startswith("limit: ")]
    lines = [["the copy rate", f"{rows[0]['copy'] / 1e9:.0f} GB/s"], *([row["name"], _share(row)] for row in rows)]
    return table([f"Share of the copy rate, at commit {file['run']['commit']}", rows[0]["machine"]], lines)


def options():
    return _by_machine("Change", "cliffs", _OPTIONS, lambda row: number(row["seconds"] / row["ordinary_seconds"]))


def first_calls():
    return _by_machine("In a new process", "overheads", _FIRST_CALLS, lambda row: duration(row["value"]))


def temporary_memory():
    most = max(row["value"] for row in recorded.rows("overheads") if row["name"].startswith("memory: "))
    return f"Besides its result, a large `encode` or `quantize` allocated at most {most:.4%} of its input's size."


def headers():
    lines = [
        [row["name"], f"{row['vec_t'] / row['copy']:.0%}", f"{row['cuda_fp8.h'] / row['copy']:.0%}"]
        for row in recorded.read("headers")
    ]
    return table(["Cast", "narrowcast's `vec_t`", "`cuda_fp8.h`"], lines)


def checkpoints():
    rows, lines = recorded.read("checkpoints"), []
    for source, title in _CHECKPOINTS.items():
        for index, row in enumerate(row for row in rows if row["source"] == source):
            job = _CHECKPOINT_JOBS.get(row["work"], f"`--to {row['work']}`")
            lines.append([title if index == 0 else "", job, f"{row['seconds']:.1f}", f"{row['peak_mb']:.0f}"])
    return table(["Source", "Job", "Seconds", "Peak memory, MB"], lines)


def hardware():
    processor, versions = recorded.provenance("processor"), recorded.provenance("versions")
    described = "{model name}, family {cpu family}, model {model}; {logical cores} logical cores; {cache size} of cache"
    lines = [
        ["GPU", recorded.provenance("gpu")],
        ["CPU", described.format_map(processor)],
        ["Software", ", ".join(f"{name} {version}" for name, version in versions.items() if version)],
        ["narrowcast", f"commit {recorded.provenance('commit')}, on {recorded.provenance('date')}"],
    ]
    return table(["", "As the machine reports it"], lines)


def headline_arrays():
    def cell(row):
        peer, peer_seconds = recorded.fastest_peer(row)
        return f"{number(peer_seconds / row['seconds'])}x {peer}"

    jobs = ("bf16 to e4m3", "quantize mxfp8", "quantize nvfp4", "dequantize nvfp4")
    return _by_machine("Large arrays, beside the fastest peer", "peers", {f"{job}, large": job for job in jobs}, cell)


def headline_checkpoint():
    rows = {row["work"]: row for row in recorded.read("checkpoints") if row["source"] == "model"}
    ours, peer, imports = rows["nvfp4"], rows["compressed-tensors, nvfp4"], rows["compressed-tensors, only imported"]
    return (
        f"On two cores, SmolLM2-135M-Instruct becomes NVFP4 in {ours['seconds']:.1f} s, "
        f"using {ours['peak_mb']:.0f} MB of memory.\n"
        f"compressed-tensors takes {peer['seconds']:.0f} s, of which {imports['seconds']:.0f} go to importing it."
    )
