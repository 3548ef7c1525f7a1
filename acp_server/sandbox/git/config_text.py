"""Edit settings in the text of a git config file, preserving the rest of the text."""

import os
import re
from collections.abc import Callable, Iterable, Mapping

from acp_server.fs.git.config import Setting, decode_config, parse_items, parse_settings

ConfigValues = dict[str, list[str]]  # all the values of each key

_ESCAPE_TABLE = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"})


def parse_values(config: bytes) -> ConfigValues:
    values: ConfigValues = {}
    for key, value in parse_settings(config):
        values.setdefault(key, []).append(value)
    return values


def diff_values(before: ConfigValues, after: ConfigValues) -> ConfigValues:
    """Map each changed key to its values in `after`. A removed key maps to an empty list."""
    return {key: after.get(key, []) for key in before | after if before.get(key) != after.get(key)}


def format_settings(settings: Iterable[Setting]) -> bytes:
    lines, previous_section = [], None
    for key, value in settings:
        if (section := key.rpartition(".")[0]) != previous_section:
            lines.append(_format_header(previous_section := section))
        lines.append(_format_line(key, value))
    return os.fsencode("".join(lines))


def apply_changes(config: bytes, changes: Mapping[str, list[str]]) -> bytes:
    """Apply `changes` as `git config` does: append values to their section, and drop emptied sections."""
    text = decode_config(config)
    sections, bodies, end = [""], [""], 0
    for item, section, setting in parse_items(text):
        bodies[-1] += text[end : item.start()]
        end = item.end()
        if item["section"] is not None:
            sections.append(section)
            bodies.append("")
        if not setting or setting[0] not in changes:
            bodies[-1] += item[0]
        elif (preceding_text := bodies[-1].rstrip(" \t")).endswith("\n"):  # remove the whole line
            bodies[-1], end = preceding_text, end + text.startswith("\n", end)
    bodies[-1] += text[end:] + "\n" * (not text.endswith("\n") and bool(text))
    last_index = {section: index for index, section in enumerate(sections)}
    for key, values in changes.items():
        if (section := key.rpartition(".")[0]) not in last_index:
            last_index[section] = len(bodies)
            sections.append(section)
            bodies.append(_format_header(section))
        if not bodies[last_index[section]].endswith("\n"):
            bodies[last_index[section]] += "\n"
        bodies[last_index[section]] += "".join(_format_line(key, value) for value in values)
    changed_sections = {key.rpartition(".")[0] for key in changes}
    retained_bodies = (
        body
        for section, body in zip(sections, bodies, strict=True)
        if section not in changed_sections
        or not re.fullmatch(r"\[[^\n]*\]\s*", body)
        or parse_settings(os.fsencode(body))
    )
    return os.fsencode("".join(retained_bodies))


def comment_out_settings(config: bytes, is_selected: Callable[[str, str], bool]) -> bytes:
    text, chunks, end = decode_config(config), [], 0
    for item, _, setting in parse_items(text):
        if setting and is_selected(*setting):
            chunks += [text[end : item.start()], "# disarmed by acp-server: ", item[0].replace("\n", "\n# ")]
            end = item.end()
    return os.fsencode("".join([*chunks, text[end:]]))


def _format_header(section: str) -> str:
    name, dot, subsection = section.partition(".")
    subsection = subsection.replace("\\", "\\\\").replace('"', '\\"')
    return f'[{name} "{subsection}"]\n' if dot else f"[{name}]\n"


def _format_line(key: str, value: str) -> str:
    quotes = '"' * (value != value.strip() or bool(re.search("[#;\r]", value)))
    return f"\t{key.rpartition('.')[2]} = {quotes}{value.translate(_ESCAPE_TABLE)}{quotes}\n"
