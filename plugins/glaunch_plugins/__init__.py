"""The built-in plugins. Like any other plugin, they import only the public API of `glaunch`."""
