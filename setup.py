"""Finds the packages under the four roots, which setup.cfg cannot. All else is in that file."""

from setuptools import find_packages, setup

setup(packages=[package for root in ("core", "agent", "export", "host") for package in find_packages(root)])
