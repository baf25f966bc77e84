"""Choose how to run a model: each optimization is applied, or has a fallback reason."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from pplmeter.backends.base import Fallback, RuntimeInfo
from pplmeter.backends.torch.decoder import TOLERANCE, Decoder, compute_relative_error
from pplmeter.backends.torch.errors import (
    OptimizationUnavailableError,
    SlowerKernelError,
    format_fallback_reason,
)
from pplmeter.backends.torch.lm_head import TorchLMHead, detect_postprocessing
from pplmeter.backends.torch.ops import linear
from pplmeter.backends.torch.optimizations import probes
from pplmeter.backends.torch.optimizations.probe_cache import ProbeCache
from pplmeter.backends.torch.optimizations.registry import (
    OPTIMIZATIONS,
    RunSize,
    check_gemm_benefit,
    check_widened_head_benefit,
)
from pplmeter.models.custom_code import is_any_patched
from pplmeter.models.introspection import quantizes_activations

LM_HEAD_KERNELS = {  # the last one that is applied is used
    "tiled_head": linear.make_torch_linear,
    "product_head": linear.make_compiled_linear,
    "onednn_head": linear.make_onednn_linear,
    "half_product_head": linear.make_widened_linear,
}


class OptimizationSelector:
    """The optimizations of one run."""

    def __init__(
        self, probe_cache: ProbeCache, resumed_run: RuntimeInfo | None
    ) -> None:
        """`resumed_run` is the stored part of the run, whose kernels are kept."""
        self.probe_cache = probe_cache
        self.resumed_run = resumed_run or RuntimeInfo()
        self.applied: list[str] = []
        self.fallbacks: dict[str, Fallback] = {}
        self.has_custom_patch = False

    def try_optimization(self, name: str, apply: Callable[[], object]) -> bool:
        """Call `apply` once for `name`, and return whether it succeeded.

        If `apply` raises, it must leave no patch behind; the reason is recorded.
        """
        if name not in self.applied and name not in self.fallbacks:
            try:
                apply()
                self.applied.append(name)
            except Exception as error:
                self.fallbacks[name] = Fallback(
                    format_fallback_reason(error), isinstance(error, SlowerKernelError)
                )
        return name in self.applied

    def check_benefit(self, name: str, check: Callable[[], None]) -> None:
        """Call `check`, unless the resumed run has already decided on `name`."""
        fallback = self.resumed_run.fallbacks.get(name)
        if fallback and fallback.is_slower:
            raise SlowerKernelError(fallback.reason)
        if name not in self.resumed_run.optimizations:
            check()

    def check_run_size(self, name: str, run_size: RunSize) -> None:
        """Raise if `run_size` is too small, unless the resumed run applied `name`."""
        if not (run_size.is_worth_probing or name in self.resumed_run.optimizations):
            raise OptimizationUnavailableError("too few tokens to amortize its probe")

    def check_not_superseded(self, superseded_by: str | None) -> None:
        if superseded_by in self.applied:
            raise OptimizationUnavailableError(f"superseded by {superseded_by}")

    def check_no_activation_quantization(self, decoder: Decoder) -> None:
        detect = partial(quantizes_activations, decoder.model)
        if self.probe_cache.get_or_compute("quantizes_activations", detect):
            raise OptimizationUnavailableError(
                "the model quantizes its activations, so no probe can validate it"
            )

    def select_lm_head(
        self, default_head: TorchLMHead, decoder: Decoder, run_size: RunSize
    ) -> TorchLMHead:
        """Return the fastest valid tiled head, or else `default_head`."""
        heads = [default_head]
        model_split, probe_output = default_head.model_split, default_head.probe_output

        def add_tiled_head(name: str, make_linear: linear.LinearFactory) -> None:
            has_postprocessing = self.probe_cache.get_or_compute(
                "postprocessing",
                partial(detect_postprocessing, model_split, probe_output),
            )
            if make_linear is not linear.make_torch_linear:
                self.check_run_size(name, run_size)
                self.check_not_superseded("product_head")
                check = (
                    check_widened_head_benefit
                    if make_linear is linear.make_widened_linear
                    else partial(check_gemm_benefit, make_linear, decoder)
                )
                weight = default_head.layer.weight
                self.check_benefit(name, partial(check, run_size, weight))
            head = TorchLMHead(
                model_split, probe_output, make_linear, has_postprocessing
            )
            self.probe_cache.get_or_compute(name, head.check_tiled_logits)
            heads.append(head)

        for name, make_linear in LM_HEAD_KERNELS.items():
            self.try_optimization(name, partial(add_tiled_head, name, make_linear))
        return heads[-1]

    def patch_decoder(
        self, decoder: Decoder, run_size: RunSize, stack: ExitStack
    ) -> None:
        """Apply every valid optimization to `decoder`, until `stack` closes."""
        # This comes first, since the optimizations are themselves patches.
        self.has_custom_patch = self.probe_cache.get_or_compute(
            "has_custom_patch", partial(is_any_patched, decoder.model.modules())
        )
        for name in OPTIMIZATIONS:
            apply = partial(self.apply_optimization, name, decoder, run_size, stack)
            self.try_optimization(name, apply)
        for mode in decoder.modes:
            mode.finish_probing()

    def apply_optimization(
        self, name: str, decoder: Decoder, run_size: RunSize, stack: ExitStack
    ) -> None:
        """Add the patches of `name` to `stack` if they preserve the probe's states."""
        optimization = OPTIMIZATIONS[name]
        self.check_run_size(name, run_size)
        self.check_not_superseded(optimization.superseded_by)
        self.check_no_activation_quantization(decoder)
        if optimization.changes_activations and self.has_custom_patch:
            raise OptimizationUnavailableError(
                "a hook or patch must receive the activations of every position"
            )
        if decoder.is_half and not optimization.preserves_rounding:
            raise OptimizationUnavailableError(
                "in 16 bits, a difference in rounding grows from layer to layer"
            )
        if check := optimization.check_benefit:
            self.check_benefit(name, partial(check, decoder, run_size))
        expected = self.probe_cache.get_or_compute(
            "hidden_states", decoder.compute_probe_states
        )

        def check_probe_states() -> None:
            error = compute_relative_error(decoder.compute_probe_states(), expected)
            if not self.is_rounding_error(decoder, error):
                raise OptimizationUnavailableError(
                    f"it changes the probe's hidden states by {error:.1e}"
                )

        with ExitStack() as patches:
            if not list(map(patches.enter_context, optimization.iter_patches(decoder))):
                raise OptimizationUnavailableError("the model has no module to patch")
            self.probe_cache.get_or_compute(name, check_probe_states)
            stack.enter_context(patches.pop_all())

    def allows_batching(self, decoder: Decoder, is_requested: bool) -> bool:
        """Return whether `decoder` computes the same states for a window in a batch.

        A 16-bit batch may round differently. That is accepted on a GPU, which needs
        batches, and if a batch size `is_requested`.
        """

        def check_batching() -> None:
            self.check_no_activation_quantization(decoder)
            error = self.probe_cache.get_or_compute(
                "batching_error", partial(probes.measure_batching_error, decoder)
            )
            may_round = decoder.is_half and (is_requested or not decoder.probe.is_cpu)
            is_accepted = may_round and error <= probes.HALF_TOLERANCE
            if not (is_accepted or self.is_rounding_error(decoder, error)):
                raise OptimizationUnavailableError(
                    f"batching changes a window's hidden states by {error:.1e}"
                )

        return self.try_optimization("batches", check_batching)

    def is_rounding_error(self, decoder: Decoder, error: float) -> bool:
        """Return whether rounding explains the relative `error` of hidden states.

        Some models, such as Pythia, amplify any rounding, including torch's own.
        """
        if TOLERANCE < error <= 100 * TOLERANCE and not decoder.is_half:
            noise = self.probe_cache.get_or_compute(
                "rounding_noise", decoder.measure_rounding_noise
            )
            return error <= 4 * noise
        return error <= TOLERANCE
