"""Azure virtual machines and scale sets, through Azure Resource Manager."""
