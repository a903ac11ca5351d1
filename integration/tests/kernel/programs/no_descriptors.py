"""Opens files with every descriptor in use. Such an open makes nothing and empties nothing."""

import errno
import os
import resource

resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
held: list[int] = []
while 19 not in held:
    held.append(os.open("old", os.O_RDONLY))
for name, flags in [("old", os.O_RDONLY), ("old", os.O_WRONLY | os.O_TRUNC), ("new", os.O_WRONLY | os.O_CREAT)]:
    try:
        os.open(name, flags)
    except OSError as error:
        print(name, errno.errorcode[error.errno or 0])
print(os.stat("old").st_size, os.path.exists("new"))
os.close(held.pop())
print(os.open("old", os.O_WRONLY | os.O_TRUNC), os.stat("old").st_size)
