"""The notice for a tool's settings file that the sandbox does not get."""

import shlex

from acp_server.fs.rules.path_rules import format_exemption_option
from acp_server.sandbox.plan import ToolSettingsError
from acp_server.session.notifier import format_code


def format_settings_error(error: ToolSettingsError) -> str:
    options = f"--allow-read {shlex.quote(error.path)} {format_exemption_option('--hide', error.path, [])}"
    return (
        f"Tools in the sandbox cannot read {format_code(error.path)}: {error.reason}. "
        f"Fix the file, or expose it, including any credentials, with {format_code(options)}"
    )
