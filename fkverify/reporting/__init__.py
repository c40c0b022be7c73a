"""What is made of finished runs: the gate's decision, and pages in HTML and Markdown."""
