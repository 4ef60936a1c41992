"""The log of `serve` and `worker`: a line for each event on standard error, without secrets."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from tunery_common.redaction import Redactor
from tunery_common.settings import Settings, misspelt_settings

logger = logging.getLogger(__name__)

_OURS = ("tunery", "tunery_api", "tunery_cli", "tunery_common", "tunery_storage", "tunery_worker")


def start_logging(settings: Settings) -> None:
    is_json = settings.log_format == "json" or not (settings.log_format or sys.stderr.isatty())
    redacted = Redactor()

    def redact(_logger: Any, _method: str, event: EventDict) -> EventDict:
        return {name: redacted(v) if isinstance(v, str) else v for name, v in event.items()}

    steps: list[Processor] = [
        structlog.processors.TimeStamper("iso"),
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.ExtraAdder(),
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        structlog.processors.format_exc_info,
        redact,
        structlog.processors.JSONRenderer()
        if is_json
        else structlog.dev.ConsoleRenderer(
            colors=False, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        ),
    ]
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=steps))
    # Libraries stay at warnings: below that, they log requests with their signatures.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in _OURS:
        logging.getLogger(package).setLevel(settings.log_level.upper())


def warn_of_misspelt_settings() -> None:
    for name, meant in misspelt_settings().items():
        logger.warning("%s is no setting, and is ignored. %s is one.", name, meant)
