"""The kernel for any alignment: cp.async or plain loads, and mma.sync."""
