# SPDX-License-Identifier: GPL-2.0
"""Seeded random faults and configuration changes under checked traffic."""
