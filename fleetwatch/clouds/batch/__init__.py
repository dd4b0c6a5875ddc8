"""The nodes and tasks of an Azure Batch account. It is only ever read."""
