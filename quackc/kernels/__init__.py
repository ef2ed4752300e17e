"""All device code. Only a build worker imports it, since it imports the DSL."""
