"""Calibration from start to end: the text, each block's codes, and the layers that `--bits` raises."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from narrowcast._checkpoint.convert.budget import Budget, Replan
from narrowcast._checkpoint.convert.calibration_options import Findings
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._modules.matrices import Tensor
from narrowcast._quality.costs import Change, estimated_costs
from narrowcast._quality.first_tokens import FirstTokens, example_first_tokens, first_token_importance
from narrowcast._quality.language_model import LanguageModel
from narrowcast._quality.layerwise import Layerwise, Observation, Target
from narrowcast._quality.matching import Matcher, read_rows
from narrowcast._quality.products import Site
from narrowcast._quality.runner import Runner, chosen_device, quick_dtype
from narrowcast._quality.sampling import sampled_runs
from narrowcast._quality.statistics import LEAST_TOKENS
from narrowcast._quality.texts import count_tokens, runs_of_text
from narrowcast._quality.workspace import Workspace, decoded_matrix, digest, key_of
from narrowcast._spec.schemes import Scheme
from narrowcast._version import __version__

_USUAL_TOKENS, _LEAST_OF_A_TEXT = 32768, 512
_TOKENS_FOR_COSTS, _TOKENS_FOR_FIRSTS = 8192, 2048
_SEED = 0
_NOT_IN_MODEL = "transformers' model does not hold it as one matrix, so it has ordinary codes"
_NO_GRADIENTS = "the model's backward pass failed, so first tokens counted as any other"


class Calibrator:
    def __init__(self, job: Job, replan: Replan) -> None:
        """Checks all that can be checked without loading the model."""
        calibration = job.request.calibration
        assert calibration
        self._job, self._tokens = job, calibration.tokens or _USUAL_TOKENS
        if self._tokens < LEAST_TOKENS:
            raise ValueError(f"--tokens {self._tokens} is too little text: calibration needs at least {LEAST_TOKENS}")
        self._model = LanguageModel(job.source)
        self._transfers = job.plans[0].quantized
        if not self._transfers:
            raise self._model.source.fault("keeps all its codes, so there is nothing to calibrate: use the wide model")
        self._budget = Budget(job, calibration.bits, replan) if calibration.bits else None
        self._text_runs = None
        if calibration.text:
            self._text_runs = runs_of_text(self._model, calibration.text, self._tokens, _LEAST_OF_A_TEXT, spreads=True)

    def run(self, folder: Path) -> Findings:
        """`folder` may hold what an interrupted run had finished."""
        device = chosen_device()
        text = self._text_runs and [run.tolist() for run in self._text_runs]
        versions = [stamp.version for stamp in self._job.stamps()]
        workspace = Workspace(folder, digest(__version__, versions, self._tokens, text, device.type))
        runner = Runner(self._model.load(), device, quick_dtype(self._model.dtype, device))
        targets, fallbacks = self._targets(runner)
        with runner:
            started = time.perf_counter()
            runs = self._text_runs or self._sampled_runs(runner, workspace)
            seconds = {"sampling": time.perf_counter() - started}
            started = time.perf_counter()
            importance = _first_tokens(runner, runs, workspace)
            seconds["gradients"] = time.perf_counter() - started
            examples = None if self._model.opening else example_first_tokens(runs)
            layerwise = Layerwise(runner, runs, FirstTokens(importance or {}, examples), workspace)
            observations = layerwise.calibrate(targets)
            transfers = dict(self._transfers)
            raised: dict[str, Scheme] = {}
            if self._budget:
                costs = _costs(runner, runs, targets, workspace)
                for scheme, chosen in self._budget.spend(lambda transfer: costs.get(key_of(transfer), 0.0)):
                    transfers |= {transfer.source.name: transfer for transfer in chosen}
                    raised |= {transfer.source.name: scheme for transfer in chosen if scheme}
        if importance is None:
            fallbacks |= dict.fromkeys(observations, _NO_GRADIENTS)
        fallbacks |= {name: each.fallback for name, each in observations.items() if each.fallback}
        return Findings(
            raised=raised,
            codes={name: codes for name, transfer in transfers.items() if (codes := workspace.codes(transfer))},
            largest_inputs=self._largest_inputs(targets, observations),
            fallbacks=fallbacks,
            summary={
                "tokens": count_tokens(runs),
                "own_text": self._text_runs is None,
                "device": device.type,
                "reused_layers": layerwise.reused_blocks,
                "seconds": seconds | layerwise.seconds,
            },
        )

    def _sampled_runs(self, runner: Runner, workspace: Workspace) -> list[Tensor]:
        if (earlier := workspace.recall("text")) is not None:
            return [torch.tensor(run) for run in earlier]
        runs = sampled_runs(self._model, runner, self._tokens, _SEED)
        workspace.remember("text", [run.tolist() for run in runs])
        return runs

    def _targets(self, runner: Runner) -> tuple[list[Target], dict[str, str]]:
        """The tensors to calibrate, and why any other is not. Embeddings are no products, and go unremarked."""
        options: dict[str, list[Transfer]] = {name: [transfer] for name, transfer in self._transfers.items()}
        for layer in self._budget.layers if self._budget else ():
            for transfer in (transfer for option in layer[1:] for transfer in option.transfers):
                options[transfer.source.name].append(transfer)
        matcher, targets, fallbacks = Matcher(runner.weights), [], {}
        for name, transfers in options.items():
            found = [matcher.match(transfers[0], matrix) for matrix in range(transfers[0].output.grid.matrices)]
            matches = [match for match in found if match]
            if len(matches) < len(found):
                fallbacks[name] = _NOT_IN_MODEL
            elif not _is_embedding(runner, matches[0].site):
                targets.append(Target(transfers, matches))
        return targets, fallbacks

    def _largest_inputs(
        self, targets: Sequence[Target], observations: Mapping[str, Observation]
    ) -> dict[str, list[float]]:
        """A matrix that saw no input takes the largest that its fellow experts saw, or else that of the whole model."""
        by_weight: dict[str, list[float]] = defaultdict(list)
        for target in targets:
            by_weight[target.matches[0].site.weight] += filter(None, observations[target.name].largest_inputs)
        overall = max((largest for seen in by_weight.values() for largest in seen), default=1.0)
        maxima = {name: [overall] * transfer.output.grid.matrices for name, transfer in self._transfers.items()}
        for target in targets:
            fellows = max(by_weight[target.matches[0].site.weight], default=overall)
            maxima[target.name] = [largest or fellows for largest in observations[target.name].largest_inputs]
        return maxima


def _is_embedding(runner: Runner, site: Site) -> bool:
    """Even if it is the head too. To suit the head, compensation would move the values that are looked up."""
    return any(isinstance(module, torch.nn.Embedding) for module, _ in runner.weights[site.weight].places)


def _some_runs(runs: Sequence[Tensor], tokens: int) -> Sequence[Tensor]:
    return runs[:: max(count_tokens(runs) // tokens, 1)]


def _first_tokens(runner: Runner, runs: Sequence[Tensor], workspace: Workspace) -> dict[Site, float] | None:
    """Their importance. None if the backward pass fails, as it does for a kernel with no gradient, or out of memory."""
    if (earlier := workspace.recall("first tokens")) is not None:
        return {Site(*site): importance for site, importance in earlier}
    try:
        found = first_token_importance(runner, _some_runs(runs, _TOKENS_FOR_FIRSTS))
    except RuntimeError:
        return None
    workspace.remember("first tokens", list(found.items()))
    return found


def _costs(runner: Runner, runs: Sequence[Tensor], targets: Sequence[Target], workspace: Workspace) -> dict[str, float]:
    """What each tensor's calibrated codes cost in KL, under each scheme that it may get. They are by `key_of`."""
    receipt = digest("costs", [key_of(transfer) for target in targets for transfer in target.transfers])
    if (earlier := workspace.recall(receipt)) is not None:
        return dict(earlier)
    by_site = defaultdict(list)
    for target in targets:
        options = [(key_of(each), codes) for each in target.transfers if (codes := workspace.codes(each))]
        for matrix, match in enumerate(target.matches if len(options) > 1 else ()):
            by_site[match.site].append((target.transfers[0], matrix, match.first_row, options))

    def changes_at(site: Site) -> Iterator[Change]:
        for transfer, matrix, first_row, options in by_site.get(site, ()):
            original = read_rows(transfer, matrix).to(runner.device)
            for key, codes in options:
                yield Change(key, first_row, decoded_matrix(codes, matrix, runner.device).sub_(original))

    some_runs = _some_runs(runs, _TOKENS_FOR_COSTS)
    costs = {str(key): cost for key, cost in estimated_costs(runner, some_runs, changes_at).items()}
    workspace.remember(receipt, costs)
    return costs
