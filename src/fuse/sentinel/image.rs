//! The least that the ext4 driver will mount: one group of 1 KiB blocks, an empty root, and no journal.

pub const LEN: usize = BLOCKS * BLOCK;

const BLOCK: usize = 1024;
const BLOCKS: usize = 64;
const INODES: usize = 16;
const INODE_LEN: usize = 128;
const ROOT_INODE: usize = 2;
const RESERVED_INODES: usize = 10;

// Where each part starts. Block 0 belongs to no group.
const SUPERBLOCK: usize = 1;
const DESCRIPTOR: usize = 2;
const BLOCK_BITMAP: usize = 3;
const INODE_BITMAP: usize = 4;
const INODE_TABLE: usize = 5;
const ROOT_BLOCK: usize = 7;

pub fn empty_ext4() -> Vec<u8> {
    let (free_blocks, free_inodes) = (BLOCKS - ROOT_BLOCK - 1, INODES - RESERVED_INODES);
    let mut image = vec![0; LEN];
    // Each field is its offset, its width and its value.
    let mut put = |start: usize, fields: &[(usize, usize, usize)]| {
        for &(offset, width, value) in fields {
            image[start + offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
        }
    };
    let superblock = [
        (0, 4, INODES),
        (4, 4, BLOCKS),
        (12, 4, free_blocks),
        (16, 4, free_inodes),
        (20, 4, SUPERBLOCK), // The first block of the first group.
        (32, 4, 8 * BLOCK),  // Blocks in a group.
        (36, 4, 8 * BLOCK),  // Clusters in a group.
        (40, 4, INODES),     // Inodes in a group.
        (54, 2, 0xffff),     // No check is due after any number of mounts.
        (56, 2, 0xef53),     // The magic number.
        (58, 2, 1),          // Clean.
        (60, 2, 1),          // Go on after an error.
    ];
    put(SUPERBLOCK * BLOCK, &superblock);
    put(DESCRIPTOR * BLOCK, &[(0, 4, BLOCK_BITMAP), (4, 4, INODE_BITMAP), (8, 4, INODE_TABLE)]);
    // The last is the number of directories.
    put(DESCRIPTOR * BLOCK, &[(12, 2, free_blocks), (14, 2, free_inodes), (16, 2, 1)]);
    // Mode, size, links, sectors and first block.
    let root = [(0, 2, 0o40700), (4, 4, BLOCK), (26, 2, 2), (28, 4, BLOCK / 512), (40, 4, ROOT_BLOCK)];
    put(INODE_TABLE * BLOCK + (ROOT_INODE - 1) * INODE_LEN, &root);
    // `.` and `..`: inode, length of the entry, length of the name, name.
    put(ROOT_BLOCK * BLOCK, &[(0, 4, ROOT_INODE), (4, 2, 12), (6, 2, 1), (8, 1, 0x2e)]);
    put(ROOT_BLOCK * BLOCK + 12, &[(0, 4, ROOT_INODE), (4, 2, BLOCK - 12), (6, 2, 2), (8, 2, 0x2e2e)]);
    for (bitmap, free) in [(BLOCK_BITMAP, ROOT_BLOCK..BLOCKS - 1), (INODE_BITMAP, RESERVED_INODES..INODES)] {
        for bit in (0..8 * BLOCK).filter(|bit| !free.contains(bit)) {
            image[bitmap * BLOCK + bit / 8] |= 1 << (bit % 8);
        }
    }
    image
}
