"""What `patch` did, and what the patched modules have done since."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from .._forwards import usage
from .._operators.library import wgmma_reasons
from .block_fallback import SMALL_WITH_OTHER_CODE
from .components import Census
from .graphs.counts import GraphCounts
from .model_fallback import MODEL_FALLBACK, UNPLANNED_TRAINING

_KINDS = (usage.LINEAR, usage.ATTENTION, usage.CONVOLUTION)
_SHOWN_REASONS = 3


class PatchReport:
    """The result of `patch`. Its counts stay live, so print it after running the model.

    Attributes:
        replaced: The kind of each patched module, by its path.
        left: Why each other block, attention module or norm has not got our fused forward, by its
            path. The layers within it, and attention itself, may still run our kernels.
        graphs: With `cuda_graphs=True`, the captures and replays of each denoiser, by its path.
        quantized: After `quantize`, the format of each 8-bit Linear, by its path.
        unquantized: After `quantize`, why each other Linear has kept its weight, by its path.
    """

    def __init__(self, census: Census | None = None, *, disabled: bool = False) -> None:
        self.replaced: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self.graphs: dict[str, GraphCounts] = {}
        self.quantized: dict[str, str] = {}
        self.unquantized: dict[str, str] = {}
        self._census, self._disabled = census, disabled
        self._counts: list[usage.Counts] = []
        self._traced_before = usage.traced_outcomes.copy()

    @property
    def flop_shares(self) -> dict[str, float]:
        """For "Linear", "attention" and "convolution": the share of their FLOPs on our kernels.

        A kind is missing until the model has computed some.
        """
        flops = {kind: self._by_reason(kind) for kind in _KINDS}
        return {kind: found[""] / found.total() for kind, found in flops.items() if found.total()}

    @property
    def stock_flops(self) -> dict[str, dict[str, int]]:
        """For the same kinds: the FLOPs that did not run our kernels, by reason, the most first."""
        return {kind: found for kind in _KINDS if (found := self._stock(kind))}

    @property
    def added(self) -> list[str]:
        """The components that were added after `patch`, and so are neither patched nor counted."""
        return [] if self._census is None else self._census.added()

    @property
    def kernel_calls(self) -> int:
        """How many uncompiled calls of the replaced modules ran our kernel."""
        return self._by_reason(usage.CALLS)[""]

    @property
    def plan_replays(self) -> int:
        """How many calls of a block were replayed from a plan. Other counts include their work."""
        return self._by_reason(usage.REPLAYS)[""]

    @property
    def refused_plans(self) -> dict[str, int]:
        """How often a block could not be given a plan, by reason. Those within it may have one."""
        return self._stock(usage.REPLAYS)

    @property
    def training_calls(self) -> int:
        """How many of `kernel_calls` needed a gradient."""
        return self._by_reason(usage.TRAINING_CALLS)[""]

    @property
    def fallbacks(self) -> dict[str, int]:
        """How many uncompiled calls of blocks, norms and activations ran stock code, by reason."""
        return self._stock(usage.CALLS)

    @property
    def stock_attention(self) -> dict[str, int]:
        """How often attention itself ran PyTorch or another backend, by reason."""
        return self._stock(usage.ATTENTION_CALLS)

    @property
    def int8_attention(self) -> dict[str, int]:
        """With `attention="int8"`: the calls of our attention by why they kept 16 bits, or ""."""
        return dict(self._by_reason(usage.INT8_CALLS))

    @property
    def sparse_attention(self) -> dict[str, int]:
        """The same with `sparsity`. The first steps count under "", but keep all blocks."""
        return dict(self._by_reason(usage.SPARSE_CALLS))

    @property
    def stock_products(self) -> dict[str, str]:
        """Why Linears and attention stay with PyTorch, for each device where a model found that."""
        return {str(device): reason for device, reason in wgmma_reasons.items() if reason}

    @property
    def traced(self) -> dict[str, int]:
        """How many calls torch.compile has traced since `patch`, in any patched model.

        The key is "kernel" for calls compiled to our kernel, and otherwise the reason why not.
        """
        return dict(usage.traced_outcomes - self._traced_before)

    def _add(self, path: str, label: str | None, of_module: usage.Usage) -> None:
        if label is not None:
            self.replaced[path] = label
        self._counts.append(of_module.counts)

    def _by_reason(self, what: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for counts in self._counts:
            for (counted, reason), amount in list(counts.items()):  # Another thread may add one.
                if counted == what:
                    total[reason] += amount
        return total

    def _stock(self, what: str) -> dict[str, int]:
        return {reason: x for reason, x in self._by_reason(what).most_common() if reason and x}

    def _describe_flops(self) -> Iterator[str]:
        shares = self.flop_shares
        yield "ltx_kernels: share of the FLOPs that ran our kernels" + (
            ":" if shares else ": none counted yet. Compiled calls are not counted"
        )
        for kind, share in shares.items():
            total = self._by_reason(kind).total()
            yield f"{share:7.1%} of {kind}"
            for reason, flops in list(self._stock(kind).items())[:_SHOWN_REASONS]:
                yield f"{flops / total:15.1%} did not: {reason}"
        with_stock_layers = MODEL_FALLBACK, UNPLANNED_TRAINING, SMALL_WITH_OTHER_CODE
        if calls := sum(self.fallbacks.get(x, 0) for x in with_stock_layers):
            yield f"Not counted: the stock layers in {calls} calls of a small block or model"
        if added := self.added:
            yield f"Added after patch, so not patched or counted (patch again): {_listed(added)}"

    def __repr__(self) -> str:
        if self._disabled:
            return "ltx_kernels: LTX_KERNELS_DISABLE is set, so nothing was replaced"
        fallbacks, traced = self.fallbacks, self.traced
        kinds = {"with a gradient": self.training_calls, "replayed from a plan": self.plan_replays}
        lines = [
            *self._describe_flops(),
            f"Modules replaced: {len(self.replaced)}",
            *_describe_modules(self.replaced),
            f"Modules without our fused forward: {len(self.left)}",
            *_describe_modules(self.left),
            f"Calls that ran our kernels: {self.kernel_calls}",
            *_describe_counts({kind: calls for kind, calls in kinds.items() if calls}),
            f"Stock calls of blocks, norms and activations: {sum(fallbacks.values())}",
            *_describe_counts(fallbacks),
        ]
        if self.quantized or self.unquantized:
            lines += [
                f"Linears in 8 bits: {len(self.quantized)}",
                *_describe_modules(self.quantized),
                f"Linears that keep their weights: {len(self.unquantized)}",
                *_describe_modules(self.unquantized),
            ]
        for device, reason in self.stock_products.items():
            lines.append(f"On {device}, Linears and attention stay with PyTorch: {reason}")
        if attention := self.stock_attention:
            lines += ["Attention that did not run our kernel:", *_describe_counts(attention)]
        for what in (usage.INT8_CALLS, usage.SPARSE_CALLS):
            if calls := self._by_reason(what):
                lines.append(f"Calls of {what}: {calls['']} of {calls.total()}")
                lines += _describe_counts({f"not: {x}": n for x, n in self._stock(what).items()})
        if refused := self.refused_plans:
            lines += ["Blocks that got no plan as a whole:", *_describe_counts(refused)]
        for path, counts in self.graphs.items():
            lines += [
                f"CUDA graphs of {path or 'the model'}: {counts.captures} captured, "
                f"{counts.replays} replays, {counts.invalidations} times outdated",
                f"Calls without a graph: {sum(counts.uncaptured.values())}",
                *_describe_counts(counts.uncaptured),
            ]
        if traced:
            lines += ["Calls traced by torch.compile, in any model:", *_describe_counts(traced)]
        return "\n".join(lines)


def _describe_modules(descriptions: dict[str, str]) -> Iterator[str]:
    groups = defaultdict(list)
    for path, description in descriptions.items():
        groups[description].append(path or "the model itself")
    for description, paths in groups.items():
        yield f"{len(paths):6} x {description} ({_listed(paths)})"


def _listed(paths: list[str]) -> str:
    return paths[0] + (", ..." if len(paths) > 1 else "")


def _describe_counts(counts: dict[str, int]) -> Iterator[str]:
    return (f"{count:6} x {outcome}" for outcome, count in counts.items())
