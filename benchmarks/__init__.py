"""Speed, against a plain PyTorch ERM. `make benchmark PACS=FOLDER` prints the table of docs/speed.md."""
