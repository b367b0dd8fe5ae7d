//! What every block and every chunk costs in CPU.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use keelfs::blocks::BlockSet;
use keelfs::disk::{Geometry, Head, Header, block_sum};
use keelfs::io::{BLOCK, Buffer};
use std::hint::black_box;

fn checksums(criterion: &mut Criterion) {
    let mut data = Buffer::new(Buffer::LARGEST);
    fastrand::Rng::with_seed(1).fill(&mut data);
    let mut group = criterion.benchmark_group("checksum");
    group.throughput(Throughput::Bytes(data.len() as u64));
    group.bench_function("2 MiB of blocks", |bench| bench.iter(|| data.chunks(BLOCK).map(block_sum).max()));
}

fn heads(criterion: &mut Criterion) {
    let geometry = Geometry::default();
    let header = Header { pool: uuid::Uuid::max(), key: Default::default(), generation: Default::default(), length: 0 };
    let sums: Vec<u32> = (0..geometry.blocks()).collect();
    criterion.bench_function("head/encode", |bench| bench.iter(|| Head::encode(geometry, &header, black_box(&sums))));
    let bytes = Head::encode(geometry, &header, &sums);
    criterion
        .bench_function("head/decode", |bench| bench.iter(|| Head::decode(geometry, header.key, black_box(&bytes))));
}

fn block_sets(criterion: &mut Criterion) {
    let mut blocks: Vec<u32> = (0..Geometry::default().blocks()).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    let fill = || blocks.iter().fold(BlockSet::default(), |set, block| set.with(&BlockSet::of(*block..block + 1)));
    criterion.bench_function("block set/fill a chunk at random", |bench| bench.iter(fill));
    criterion.bench_function("buffer/take and return", |bench| bench.iter(|| Buffer::new(black_box(BLOCK))));
}

criterion_group!(benches, checksums, heads, block_sets);
criterion_main!(benches);
