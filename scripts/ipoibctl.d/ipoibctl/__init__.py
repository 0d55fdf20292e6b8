# SPDX-License-Identifier: GPL-2.0
"""The commands of ipoibctl. They need Python 3.9, and only its standard library."""

from typing import Any

# One record of a command's output, as --json prints it.
Row = dict[str, Any]

# The exit statuses, which are those of Nagios's plugins.
OK, WARNING, CRITICAL, UNABLE = range(4)


class Failure(Exception):
    """Ends a command. Its text is one line for the user."""
