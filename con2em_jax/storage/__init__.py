"""The work directory and its formats. Nothing here unpickles or runs what it reads."""
