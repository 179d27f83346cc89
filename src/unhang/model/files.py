"""What a file's name says of its content."""

import re

# Writing one is neither progress nor a result.
LOG_FILE = re.compile(r"(\.(log|out|err)(\.\d+)?|[/\\_]log(s?_?\w*)\.txt|\.tfevents\.[^/\\]*|\.wandb)$")
