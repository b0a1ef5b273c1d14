"""The check that the extra `calibrate` is installed. It must itself import without it."""

from narrowcast._errors import BackendError

_ADVICE = "pip install 'narrowcast[calibrate]'"


def require_extra(what: str) -> None:
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise BackendError(f"{what} runs the model, and needs torch and transformers: {_ADVICE} ({error})") from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise BackendError(f"{what} needs transformers 5, not {transformers.__version__}: {_ADVICE}")
