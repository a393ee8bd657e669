"""The model-labelled comments of a whole program.

`# expect:` lists the right causes, `# as:` says whether that is a failure, a warning or either,
`# raises:` has words of the engine's error, and `# options:` has options for gradwalk.
`# <- cause` marks each line that may be blamed.
"""

import linecache
import re


def label(path, key):
    return " ".join(re.findall(f"^# {key}: (.*)", path.read_text(), re.MULTILINE))


def assert_as_labelled(path, report, causes="", shown_as="failure"):
    lists = {"failure": report.groups, "warning": report.warnings}
    groups = lists.get(label(path, "as") or shown_as, report.groups + report.warnings)
    causes = (label(path, "expect") or causes).split()
    assert groups and all(group.cause in causes for group in groups), report
    for group in groups if "# <- cause" in path.read_text() else ():
        assert group.file and "# <- cause" in linecache.getline(group.file, group.line), report
    return groups
