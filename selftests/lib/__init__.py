# SPDX-License-Identifier: GPL-2.0
"""What the tests share. Documentation/testing.md says how to write one."""
