/* An idmapped mount, which older versions of mount(8) cannot make.
 *
 *   idmap USER_NAMESPACE SOURCE TARGET
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **words) {
    if (count != 4)
        errx(2, "usage: idmap USER_NAMESPACE SOURCE TARGET");
    struct mount_attr idmap = {.attr_set = MOUNT_ATTR_IDMAP, .userns_fd = open(words[1], O_RDONLY)};
    int tree = syscall(SYS_open_tree, AT_FDCWD, words[2], OPEN_TREE_CLONE);
    if (tree < 0 || syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH, &idmap, sizeof idmap) ||
        syscall(SYS_move_mount, tree, "", AT_FDCWD, words[3], MOVE_MOUNT_F_EMPTY_PATH))
        err(1, "%s", words[2]);
}
