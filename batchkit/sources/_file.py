"""A local file that must stay as it was when it was indexed."""

from batchkit._files import LocalFile

File = LocalFile
