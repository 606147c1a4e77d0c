"""One module per command. Each parses, calls the API and prints."""

from panoptes.core.errors import remember_ctrl_c

remember_ctrl_c()  # here, before the imports that take most of a command's start
