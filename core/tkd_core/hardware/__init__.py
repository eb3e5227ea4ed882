"""Descriptions of boards, and of the devices that programs run on."""
