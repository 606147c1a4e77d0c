"""The commands, grouped by stage. Each parses its arguments, calls a public function and prints.

`--help` imports every module here, so they import nothing heavy. The functions of `panoptes` are
loaded only when they are first used.
"""

from panoptes.core.errors import remember_ctrl_c

remember_ctrl_c()  # here, before the imports that take most of a command's start
