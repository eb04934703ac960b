"""The model loader, with which vLLM starts from a version and reads no weights from disk."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm import distributed
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.platforms import current_platform

from ._errors import NotFound, SchemaError
from ._vllm_layout import checkpoint_layout
from ._vllm_reading import TIMEOUT_S, HeldVersion, hold_together, on_every_worker, open_weights

logger = init_logger("vllm.rlshm")


@dataclasses.dataclass(frozen=True)
class _Options:
    """What --model-loader-extra-config may have."""

    weights: str
    version: int | str | None = None
    timeout: float | None = TIMEOUT_S
    fallback: str | None = None  # the load format to use while there is no version


def _options_of(given: Any) -> _Options:
    known = [field.name for field in dataclasses.fields(_Options)]
    if not isinstance(given, dict) or "weights" not in given or given.keys() - known:
        raise SchemaError(
            """--load-format rlshm needs --model-loader-extra-config '{"weights": "JOB/NAME"}', which may """
            f"also have {', '.join(known[1:])}; it is {given!r}"
        )
    if given.get("fallback") == "rlshm":
        raise SchemaError('"fallback" is another load format, such as "auto"')
    return _Options(**given)


def _is_draft(model_config: Any) -> bool:
    speculation = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
    return speculation is not None and model_config is speculation.draft_model_config


class ModelLoader(model_loader.BaseModelLoader):  # type: ignore[misc]
    """Loads the newest version, or a chosen one. The config and the tokenizer still come from --model."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._options = _options_of(load_config.model_loader_extra_config)

    def download_model(self, model_config: Any) -> None:
        """Does nothing: the weights are in memory."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        if _is_draft(model_config):
            self._other_loader("auto").load_weights(model, model_config)
        elif self._options.fallback and not self._has_version():
            logger.warning(
                "%s has no version yet, so rlshm loads %s", self._options.weights, model_config.model
            )
            self._other_loader(self._options.fallback).load_weights(model, model_config)
        else:
            with self._tensors(model, model_config) as tensors:
                loaded = model.load_weights(tensors)
            if loaded is not None and model_config.quantization is None:
                self._other_loader("auto").track_weights_loading(model, loaded)

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: Any, *, is_checkpoint_format: bool = True
    ) -> None:
        """Serves reload_weights(). The version is chosen and checked before the model changes."""
        from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

        if self._options.fallback and not self._has_version():
            self._other_loader(self._options.fallback).reload_model(
                vllm_config, model_config, model, is_checkpoint_format=is_checkpoint_format
            )
            return
        with self._tensors(model, model_config) as tensors:
            reload_weights_from_iterator(
                vllm_config, model, tensors, is_checkpoint_format, model_config=model_config
            )

    def _other_loader(self, load_format: str) -> Any:
        return model_loader.get_model_loader(
            dataclasses.replace(self.load_config, load_format=load_format, model_loader_extra_config={})
        )

    def _has_version(self) -> bool:
        """An absent supervisor is an error and not a reason to fall back: it may have newer weights."""

        def look() -> bool:
            try:
                return open_weights(self._options.weights, None).version > 0
            except NotFound:
                return False

        return any(on_every_worker([distributed.get_world_group()], look))

    @contextmanager
    def _tensors(self, model: Any, model_config: Any) -> Iterator[Iterator[tuple[str, Any]]]:
        options, device = self._options, self.load_config.device or current_platform.device_type

        def hold(version: int | str | None) -> HeldVersion:
            return HeldVersion(
                open_weights(options.weights, options.timeout), version, device, options.timeout
            )

        held = hold_together([distributed.get_world_group()], hold, options.version)
        try:
            try:
                layout = checkpoint_layout(model, model_config, held.shapes)
            except SchemaError as error:
                raise SchemaError(f"{held}: {error}") from None
            logger.info("rlshm loads %s", held)
            yield held.tensors(layout)
        finally:
            held.release()
