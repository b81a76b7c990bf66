"""The engine's side of the ranks: starts them, hands them plans and collects their results."""

from decoder_service.executor.executor import NewExecutor
from decoder_service.executor.inbox import HostLostError, PipelineError
from decoder_service.executor.inproc import InprocExecutor
from decoder_service.executor.pipeline import Pipeline
from decoder_service.executor.processes import ProcessExecutor
from decoder_service.models import ModelSpec
from decoder_service.models.shard import plan_shards
from decoder_service.worker.messages import RankConfig, RankSettings
from shared.model.checkpoint import Checkpoint
from splitserve.settings import DecoderSettings

__all__ = ["HostLostError", "Pipeline", "PipelineError", "create_pipeline"]


def create_pipeline(
    settings: DecoderSettings,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    *,
    dtype: str,
    max_model_len: int,
    segment: str | None,
    eos_tokens: tuple[int, ...],
    executor: NewExecutor | None = None,
) -> Pipeline:
    """The pipeline that `settings` ask for, not yet started. Without `executor`, on this host."""
    configs = tuple(
        RankConfig(
            settings=RankSettings.of(settings),
            spec=spec,
            shard=shard,
            folder=str(checkpoint.folder),
            dtype=dtype,
            max_model_len=max_model_len,
            eos_tokens=eos_tokens,
            segment=segment,
            depth=settings.pp + 1 if settings.async_scheduling else 1,
        )
        for shard in plan_shards(spec, settings.pp, settings.tp, settings.pcp)
    )
    local = InprocExecutor if settings.executor == "inproc" else ProcessExecutor
    return Pipeline(configs, executor or local, checkpoint)
