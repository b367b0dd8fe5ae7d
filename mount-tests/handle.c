/* File handles, for which Rust has no safe call.
 *
 *   handle save FILE PATH           stores PATH's handle in FILE
 *   handle open FILE MOUNT SCRIPT   runs SCRIPT with that handle as its standard input
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int must(int result, const char *what) {
    if (result < 0)
        err(1, "%s", what);
    return result;
}

int main(int argc, char **argv) {
    size_t size = sizeof(struct file_handle) + MAX_HANDLE_SZ;
    struct file_handle *handle = calloc(1, size);
    if (argc == 4 && !strcmp(argv[1], "save")) {
        int mount_id;
        handle->handle_bytes = MAX_HANDLE_SZ;
        must(name_to_handle_at(AT_FDCWD, argv[3], handle, &mount_id, 0), "name_to_handle_at");
        must(write(must(creat(argv[2], 0600), argv[2]), handle, size), argv[2]);
        return 0;
    }
    if (argc == 5 && !strcmp(argv[1], "open")) {
        must(read(must(open(argv[2], O_RDONLY), argv[2]), handle, size), argv[2]);
        int mount = must(open(argv[3], O_RDONLY), argv[3]);
        must(dup2(must(open_by_handle_at(mount, handle, O_RDONLY), "open_by_handle_at"), 0), "dup2");
        must(execlp("sh", "sh", "-c", argv[4], NULL), "sh");
    }
    errx(2, "usage: handle save FILE PATH | handle open FILE MOUNT SCRIPT");
}
