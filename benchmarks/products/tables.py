"""The tables of `nc.linear` in docs/performance.md. Each function named `linear_...` makes one marked section."""

from functools import wraps

from benchmarks import recorded
from benchmarks.markdown import LOSS, MISSED, grid, number, table
from benchmarks.products.cases import BFLOAT16, GGML, REPACKED_GGML, SMALL_LAYER, rivals
from benchmarks.products.targets import Results, model_misses

NOT_RECORDED = "No run is recorded."
RUNS = {"gpu": "GPU", "cpu": "CPU", "model": "Model"}


def _read(run):
    try:
        return recorded.read(f"products/{run}")
    except FileNotFoundError:
        return None


def _section(run):
    """Makes a section from a function of that run's file."""

    def decorate(make):
        @wraps(make)
        def section():
            file = _read(run)
            return make(file) if file else NOT_RECORDED

        return section

    return decorate


def _grid(heading, cells):
    return grid(heading, cells) if cells else NOT_RECORDED


def _speed(results, ours, rival):
    comparison = results.comparisons(ours).get(rival)
    if comparison is None:
        return "-"
    if rival == "reading":
        text = f"{comparison.speed:.0%}"
    else:
        text = f"{comparison.speed:.2f}" if comparison.speed < 1.995 else number(comparison.speed)
        text = f"**{text}**" if comparison.speed < LOSS else text
    return text + MISSED * comparison.is_missed


def _microseconds(results, case):
    return number(results.seconds[case] * 1e6) if case in results.seconds else "failed"


def _speeds(results, ours, *names):
    return " / ".join(_speed(results, ours, name) for name in names)


def _rows(case):
    return "1 row" if case.rows == 1 else f"{case.rows} rows"


def _layer(case):
    return case.layer.replace("x", " x ")


def _threads(case):
    return "one thread" if case.threads == 1 else f"{case.threads} threads"


def _bfloat16_layers(results):
    return [case for case in results.ours if case.x == BFLOAT16 and case.layer != SMALL_LAYER]


@_section("gpu")
def linear_gpu_times(file):
    """NVFP4's times beside those of its rivals, which show the scale of the other tables' ratios."""
    results, cells = Results(file["rows"]), {}
    titles = {"wide": "cuBLAS, bfloat16", "Humming": "Humming, NVFP4", "torch int4": "torch, int4"}
    for ours in _bfloat16_layers(results):
        if ours.scheme == "nvfp4":
            cells[f"{_layer(ours)}: narrowcast, NVFP4", _rows(ours)] = _microseconds(results, ours)
            for name, rival in rivals(ours).items():
                if rival in results.seconds and rival.rows == ours.rows:
                    title = titles.get(name, "only reading NVFP4")
                    cells[f"{_layer(ours)}: {title}", _rows(ours)] = _microseconds(results, rival)
    return _grid("µs in a CUDA graph", cells)


@_section("gpu")
def linear_gpu_schemes(file):
    results, layers = Results(file["rows"]), {}
    for ours in _bfloat16_layers(results):
        layers.setdefault(_layer(ours), {})[ours.scheme, _rows(ours)] = _speeds(results, ours, "Humming", "wide")
    return "\n\n".join(grid(f"{layer}: over Humming / cuBLAS", cells) for layer, cells in layers.items())


@_section("gpu")
def linear_gpu_reading(file):
    results = Results(file["rows"])
    one_row = [ours for ours in _bfloat16_layers(results) if ours.rows == 1]
    cells = {(ours.scheme, _layer(ours)): _speed(results, ours, "reading") for ours in one_row}
    return _grid("One row: share of the reading rate", cells)


def _beside_the_wide_product(heading, results, cases):
    cases = sorted(cases, key=lambda case: (case.scheme, case.x))
    cells = {(f"{ours.scheme}, {ours.x}, {_layer(ours)}", _rows(ours)): _speed(results, ours, "wide") for ours in cases}
    return _grid(heading, cells)


@_section("gpu")
def linear_gpu_dtypes(file):
    results = Results(file["rows"])
    cases = [ours for ours in results.ours if ours.x != BFLOAT16]
    return _beside_the_wide_product("Over cuBLAS in x's dtype", results, cases)


@_section("gpu")
def linear_small_calls(file):
    results, cells = Results(file["rows"]), {}
    for ours in results.ours:
        if ours.layer == SMALL_LAYER:
            cells[ours.scheme, "`nc.linear`, µs"] = _microseconds(results, ours)
            cells[ours.scheme, "torch's `linear`, µs"] = _microseconds(results, rivals(ours)["wide"])
            cells[ours.scheme, "speed"] = _speed(results, ours, "wide")
    return _grid("From Python: one row, 256 x 256", cells)


def _one_row(results):
    return sorted((ours for ours in results.ours if ours.rows == 1), key=lambda ours: ours.threads)


@_section("cpu")
def linear_cpu_reading(file):
    results, cells = Results(file["rows"]), {}
    for ours in _one_row(results):
        time = _microseconds(results, ours)
        cells[ours.scheme, f"{_layer(ours)}, {_threads(ours)}"] = f"{time}, {_speed(results, ours, 'reading')}"
    return _grid("One row: µs, share of the reading rate", cells)


@_section("cpu")
def linear_cpu_peers(file):
    results, cells = Results(file["rows"]), {}
    titles = {"wide": "torch float32", "wide bfloat16": "torch bfloat16"}
    for ours in _one_row(results):
        for name in results.comparisons(ours):
            is_shown = name in (GGML, REPACKED_GGML, "torch int4") or (name in titles and ours.scheme == "nvfp4")
            if is_shown:
                title = f"{ours.scheme} over {titles.get(name, name)}"
                cells[title, f"{_layer(ours)}, {_threads(ours)}"] = _speed(results, ours, name)
    return _grid("One row: speed", cells)


@_section("cpu")
def linear_cpu_rows(file):
    results = Results(file["rows"])
    cases = [ours for ours in results.ours if ours.rows > 1]
    return _beside_the_wide_product("All threads: over the wide product", results, cases)


@_section("model")
def linear_model(file):
    lines = []
    for row in file["rows"]:
        misses = set(model_misses(row, file["rows"]))
        variant = [f"{row['weights']} weights, {row['dtype']} activations", str(row["threads"])]
        speeds = [number(row["tokens a second"]) + MISSED * ("speed" in misses), number(row["prompt tokens a second"])]
        ratio = f"{row['tensor bytes'] / row['file bytes']:.2f}" + MISSED * ("memory" in misses)
        lines.append([*variant, *speeds, f"{row['tensor bytes'] / 1e6:.0f}", ratio])
    headings = ["Threads", "Tokens a second", "In a prompt", "Memory, MB", "Over the file's size"]
    return table([file["run"]["model"], *headings], lines)


def linear_headline():
    """For the README."""
    gpu, cpu = (Results(_read(run)["rows"]) for run in ("gpu", "cpu"))

    def speeds(results, rivals, **fields):
        wanted = {"scheme": "nvfp4", "layer": "14336x4096", **fields}
        (ours,) = [case for case in results.ours if wanted.items() <= case._asdict().items()]
        comparisons = results.comparisons(ours)
        return ", ".join(f"{comparisons[rival].speed:.1f}x {title}" for rival, title in rivals.items())

    on_gpu, on_cpu = {"wide": "cuBLAS bf16", "Humming": "Humming"}, {"wide bfloat16": "torch bf16", GGML: GGML}
    lines = [["H100", str(rows), speeds(gpu, on_gpu, x=BFLOAT16, rows=rows)] for rows in (1, 16, 256)]
    lines.append(["CPU, one thread", "1", speeds(cpu, on_cpu, threads=1, rows=1)])
    return table(["`linear` with NVFP4 weights, 14336 x 4096", "Rows of x", "Speed"], lines)


def described_processor(run):
    described = "{model name}, family {cpu family}, model {model}; {logical cores} logical cores; {cache size} of cache"
    return described.format_map(run["processor"])


def linear_hardware():
    lines = []
    for name, title in RUNS.items():
        if file := _read(name):
            run = file["run"]
            software = ", ".join(f"{package} {version}" for package, version in run["versions"].items() if version)
            machine = run["gpu"] if name == "gpu" else described_processor(run)
            lines.append([title, machine, software, f"{run['commit']}, on {run['date']}"])
    return table(["Run", "As the machine reports it", "Software", "Commit"], lines) if lines else NOT_RECORDED
