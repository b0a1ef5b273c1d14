"""The tables of fitted schemes and GGUF in docs/performance.md. Each `fitted_...` makes one marked section."""

from benchmarks import recorded
from benchmarks.markdown import MISSED, grid, number, table
from benchmarks.products.tables import described_processor


def _title(row):
    machine = row["machine"]
    if not machine.startswith("CPU"):
        return machine
    threads = machine.rpartition("x")[2]
    return "CPU, one thread" if threads == "1" else f"CPU, {threads} threads"


def _rows():
    return recorded.read("fitted/arrays")["rows"]


def fitted_quantizing():
    cells = {}
    for row in _rows():
        rates = row["weights a second"]
        text = " / ".join(number(rates[rule] / 1e9) for rule in ("fit", "best"))
        if "ggml" in rates:
            text += f", {number(rates['fit'] / rates['ggml'])}x ggml" + MISSED * ("fit" in row["missed"])
        cells[row["scheme"], _title(row)] = text
    return grid("Billions of weights a second, `fit` / `best`", cells)


def fitted_decoding():
    def shares(row):
        return " / ".join(f"{share:.0%}" + MISSED * (name in row["missed"]) for name, share in row["decoding"].items())

    return grid("Share of the copy rate, to f32 / bf16", {(row["scheme"], _title(row)): shares(row) for row in _rows()})


def fitted_hardware():
    run = recorded.read("fitted/arrays")["run"]
    return f"The GPU is an {run['gpu']}. Its host is: {described_processor(run)}. The commit is {run['commit']}."


def fitted_model():
    results, lines = recorded.read("fitted/model"), []
    for row in results["rows"]:
        cells = {"time": f"{row['seconds']:.1f}", "memory": f"{row['peak_mb']:.0f}", "size": "", "KL": ""}
        if "kl" in row:
            cells |= {"size": f"{row['bytes']:,}", "KL": f"{row['kl']:.4f} ± {row['kl_error']:.4f}"}
        if "speedup" in row:
            cells["time"] += f", {row['speedup']:.1f}x llama.cpp"
        lines.append([row["work"], *(text + MISSED * (name in row.get("missed", ())) for name, text in cells.items())])
    settings = results["arguments"]
    method = (
        f"It had {settings['threads']} cores of: {described_processor(results)}. The commit is {results['commit']}.\n"
        f"KL is over {settings['chunks']} chunks of 512 tokens of `{results['text']}`."
    )
    return table([settings["model"], "Seconds", "Peak memory, MB", "Bytes", "KL"], lines) + "\n\n" + method


def fitted_headline():
    """For the README."""
    rows = {row["work"]: row for row in recorded.read("fitted/model")["rows"]}
    ours, theirs = rows["narrowcast, best"], rows["llama.cpp, both steps"]
    return (
        f"SmolLM2-360M-Instruct becomes a Q4_K_M GGUF in {ours['seconds']:.1f} s. "
        f"llama.cpp's two steps take {theirs['seconds']:.0f} s."
    )
