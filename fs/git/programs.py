"""Identify the settings that can make git execute a program (see git-config), and Git LFS's hooks."""

import re

# Other tools also store settings in git's config, and git adds new keys, so common suffixes match too.
_PROGRAM_KEY = re.compile(
    r"""
    (?: alias | pager | hook | filter | include | includeif | protocol | instaweb | man | browser | guitool
      | difftool | mergetool | lfs\.(?:customtransfer|extension) ) \..*
    | .* (?: cmd | command | program | prog | helper | hooks? | editor | pager
         | askpass | browser | tool | viewer )
    | core\.(?: hookspath | fsmonitor | gitproxy | worktree ) | init\.templatedir
    | extensions\.refstorage | submodule\..*\.gitdir  # these can name a directory elsewhere
    | diff\.external | diff\..*\.textconv | merge\..*\.driver | interactive\.difffilter
    | remote\..*\.(?: uploadpack | receivepack | vcs ) | submodule\..*\.update
    | pull\.(?: twohead | octopus ) | branch\..*\.mergeoptions
    | sendemail\.(?:.*\.)?smtpserver | imap\.tunnel | rebase\.instructionformat
    """,
    re.VERBOSE | re.DOTALL,
)
# Values that select a built-in behaviour instead of a program.
_BUILT_IN_SETTING = re.compile(
    r"""
    (?: core\.fsmonitor | pager\.[\w-]+ | (?:diff|merge)tool\.(?:prompt|keepbackup) ) = (?:true|false)
    | extensions\.refstorage = (?:files|reftable)
    | filter\.lfs\.\w+ = (?: true | git-lfs\ (?:clean\ --\ %f | smudge\ --\ %f | filter-process) )
    | submodule\.[^=]*\.update = (?:checkout|rebase|merge|none)
    | branch\.[^=]*\.mergeoptions = (?:--(?:no-)?(?:ff|ff-only|squash|commit|edit|log)\ ?)*
    """,
    re.VERBOSE,
)
# Git LFS installs these hooks in any repository where its filter runs. The message varies by version.
_LFS_HOOK = re.compile(
    rb"""\#!/bin/sh\n
    command\ -v\ git-lfs\ >/dev/null\ 2>&1\ \|\|
    \ \{\ (?: echo\ >&2 | printf\ >&2\ "\\n%s\\n\\n" )\ "(?: [\w .,;'()/-] | \\n )*";\ exit\ 2;\ \}\n
    git\ lfs\ (?: pre-push | post-checkout | post-commit | post-merge )\ "\$@"\n
    """,
    re.VERBOSE,
)


def is_lfs_hook(content: bytes) -> bool:
    return bool(_LFS_HOOK.fullmatch(content))


def may_run_program(key: str, value: str) -> bool:
    return bool(_PROGRAM_KEY.fullmatch(key)) and (
        "=" in key or not _BUILT_IN_SETTING.fullmatch(f"{key}={value}")
    )
