"""Turns a plan into a program: ATen ops into kernel IR, the IR into schedules, and those into source."""
