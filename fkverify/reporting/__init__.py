"""What is made of finished runs: the gate's decision, and pages in HTML and Markdown."""

from fkverify._moved import names_that_left

__getattr__ = names_that_left(__name__)
