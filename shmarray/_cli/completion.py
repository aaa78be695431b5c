"""Completing names in a shell. They are spelt as `ls` shows them, and the commands take that spelling too."""

from click.shell_completion import BashComplete, add_completion_class

from shmarray._cli.text import printable
from shmarray._errors import Error


@add_completion_class
class _Bash(BashComplete):
    # click's script drops backslashes, and puts a name such as "a;b" or "*" on the command line unquoted.
    source_template = """\
%(complete_func)s() {
    local type value
    while IFS=, read -r type value; do
        case $type in
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
            plain) COMPREPLY+=("$(printf %%q "$value")") ;;
        esac
    done < <(env COMP_WORDS="${COMP_WORDS[*]}" COMP_CWORD=$COMP_CWORD %(complete_var)s=bash_complete "$1")
}
complete -o nosort -F %(complete_func)s %(prog_name)s
"""


def _names() -> list[str]:
    """From the directory alone, so that a Tab never starts a daemon."""
    from shmarray._client import store

    try:
        directory = store.current().opened()
    except (Error, OSError, ValueError):
        return []
    return directory.names() if directory else []


def stored_names(context: object, parameter: object, incomplete: str) -> list[str]:
    return sorted(name for name in map(printable, _names()) if name.startswith(printable(incomplete)))


def name_spelt(given: str) -> str:
    """The one stored name that is shown as `given`, or else `given` itself."""
    matches = [name for name in _names() if printable(name) == given] if "\\" in given else []
    return matches[0] if len(matches) == 1 else given
