"""Measures the machine: cores, RAM, cgroups, devices and the speed of their kernels."""
