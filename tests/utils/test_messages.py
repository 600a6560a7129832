"""The logger, and the conversion of errors to messages."""

import logging

import pytest

from mgdat_kit.utils.errors import InputError, exit_on_user_error
from mgdat_kit.utils.logging import logger


def test_log_level_hides_progress_messages_but_not_warnings(capsys):
    logger.info("100% done")
    logging.getLogger("mgdat").setLevel(logging.WARNING)
    try:
        logger.info("hidden")
        logger.warning("no labels")
    finally:
        logger.setLevel(logging.INFO)
    assert capsys.readouterr().err == "100% done\nwarning: no labels\n"


def test_messages_escape_control_characters_except_newlines(capsys):
    message, expected = "ship\x1b[2J\r\nbridge", "ship\\x1b[2J\\r\nbridge"
    logger.info(message)
    assert capsys.readouterr().err == f"{expected}\n"
    with pytest.raises(SystemExit) as exit_info, exit_on_user_error():
        raise InputError(message)
    assert exit_info.value.code == f"error: {expected}"


def test_programming_error_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="shape"), exit_on_user_error():
        raise RuntimeError("shape mismatch")
