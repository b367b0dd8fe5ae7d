//! Reading and writing one kind of row by its types. Every value is checked as it is loaded.

use super::key_part::{Compound, KeyPart};
use super::read::Cursor;
use super::records::{decode, encode};
use super::{Batch, Key, Lost, Meta};
use crate::disk::{Fault, Geometry, Lane, Outcome};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The rows whose keys start with one prefix. Reading a row that is lost, cannot be decoded or is not valid fails with
/// [`Fault::Corrupt`].
pub struct Table<K, V> {
    prefix: &'static [u8],
    /// The prefix of another table, whose rows lie inside this one's range and after all of its rows.
    nested: Option<&'static [u8]>,
    encode: fn(&V) -> Bytes,
    decode: fn(Bytes) -> Option<V>,
    is_valid: fn(&K, &V, Geometry) -> bool,
}

impl<K, V: Serialize + DeserializeOwned> Table<K, V> {
    /// A table whose values are stored with postcard.
    pub(super) const fn new(prefix: &'static [u8]) -> Self {
        Table::with_codec(prefix, encode, |bytes| decode(&bytes).ok())
    }

    pub(super) const fn json(prefix: &'static [u8]) -> Self {
        let encode = |value: &V| serde_json::to_vec(value).expect("records always encode").into();
        Table::with_codec(prefix, encode, |bytes| serde_json::from_slice(&bytes).ok())
    }
}

impl<K> Table<K, Bytes> {
    /// A table whose values are stored as they are.
    pub(super) const fn bytes(prefix: &'static [u8]) -> Self {
        // A copy, since a value may be a small part of a large buffer, which the overlay would keep alive.
        Table::with_codec(prefix, |value| Bytes::copy_from_slice(value), Some)
    }

    /// Like [`Table::put`], for a value that is not in a `Bytes`.
    pub fn put_slice(&self, batch: &mut Batch<'_>, key: K, value: &[u8])
    where
        K: KeyPart,
    {
        batch.set(self.key(&key), Some(Bytes::copy_from_slice(value)));
    }
}

impl<K, V> Table<K, V> {
    pub(super) const fn with_codec(
        prefix: &'static [u8],
        encode: fn(&V) -> Bytes,
        decode: fn(Bytes) -> Option<V>,
    ) -> Self {
        Table { prefix, nested: None, encode, decode, is_valid: |_, _, _| true }
    }

    pub(super) const fn valid_if(self, is_valid: fn(&K, &V, Geometry) -> bool) -> Self {
        Table { is_valid, ..self }
    }

    pub(super) const fn ending_at(self, nested: &'static [u8]) -> Self {
        Table { nested: Some(nested), ..self }
    }
}

impl<K: KeyPart, V> Table<K, V> {
    pub(super) fn prefix(&self) -> Key {
        Key::default().bytes(self.prefix)
    }

    pub(super) fn key(&self, key: &K) -> Key {
        key.append_to(self.prefix())
    }

    pub(super) fn parse_key(&self, key: &Key) -> Outcome<K> {
        let mut rest = key.as_slice().strip_prefix(self.prefix).ok_or(Fault::Corrupt)?;
        K::take_from(&mut rest).filter(|_| rest.is_empty()).ok_or(Fault::Corrupt)
    }

    /// A row as it is stored.
    pub(super) fn row(&self, key: &K, value: &V) -> (Key, Bytes) {
        (self.key(key), (self.encode)(value))
    }

    pub(super) fn load(&self, key: &K, value: Bytes, geometry: Geometry) -> Outcome<V> {
        (self.decode)(value).filter(|value| (self.is_valid)(key, value, geometry)).ok_or(Fault::Corrupt)
    }

    pub async fn get(&self, meta: &Meta, key: K) -> Outcome<Option<V>> {
        meta.get(self.key(&key)).await?.map(|value| self.load(&key, value, meta.geometry)).transpose()
    }

    /// Like [`Table::get`], but a row that is lost counts as absent.
    pub async fn get_surviving(&self, meta: &Meta, key: K) -> Outcome<Option<V>> {
        let stored_key = self.key(&key);
        match self.get(meta, key).await {
            Err(Fault::Corrupt) if meta.live.lock().lost.covers(&stored_key) => Ok(None),
            value => value,
        }
    }

    pub fn put(&self, batch: &mut Batch<'_>, key: K, value: &V) {
        batch.set(self.key(&key), Some((self.encode)(value)));
    }

    pub fn delete(&self, batch: &mut Batch<'_>, key: K) {
        batch.set(self.key(&key), None);
    }

    /// Puts a row, or with no value, deletes it.
    pub fn set(&self, batch: &mut Batch<'_>, key: K, value: Option<&V>) {
        batch.set(self.key(&key), value.map(self.encode));
    }

    /// All rows, in the order of their keys.
    pub fn scan<'a>(&'a self, meta: &'a Meta) -> Scan<'a, K, V> {
        Scan { table: self, geometry: meta.geometry, rows: meta.scan(self.prefix()) }
    }

    /// The rows whose keys start with `first`, in order.
    pub fn scan_under<'a>(&'a self, meta: &'a Meta, first: K::First) -> Scan<'a, K, V>
    where
        K: Compound,
    {
        Scan { table: self, geometry: meta.geometry, rows: meta.scan(first.append_to(self.prefix())) }
    }

    /// Whether this row was on a page that is lost.
    pub fn has_lost_row(&self, lost: &Lost, key: K) -> bool {
        lost.covers(&self.key(&key))
    }

    /// Whether any of its rows, or any change to one, may be among what is lost.
    pub fn may_have_lost_rows(&self, lost: &Lost) -> bool {
        lost.has_frames() || lost.touches(&self.prefix(), &self.prefix(), None)
    }
}

/// A scan in progress. It is no snapshot: it sees every row that exists throughout, and may see others.
pub struct Scan<'a, K, V> {
    table: &'a Table<K, V>,
    geometry: Geometry,
    rows: Cursor<'a>,
}

impl<K: KeyPart, V> Scan<'_, K, V> {
    pub fn starting_at(self, key: K) -> Self {
        Scan { rows: self.rows.starting_at(self.table.key(&key)), ..self }
    }

    pub fn starting_after(self, key: K) -> Self {
        Scan { rows: self.rows.starting_at(self.table.key(&key).successor()), ..self }
    }

    /// For a long scan, which should not keep the thread that it runs on.
    pub fn in_lane(self, lane: Lane) -> Self {
        Scan { rows: self.rows.in_lane(lane), ..self }
    }

    /// Passes over rows that are lost, where a scan would otherwise fail.
    pub fn surviving(self) -> Self {
        Scan { rows: self.rows.surviving(), ..self }
    }

    fn parse(&self, row: Option<(Key, Bytes)>) -> Outcome<Option<(K, Bytes)>> {
        let is_nested = |key: &Key| self.table.nested.is_some_and(|nested| key.as_slice().starts_with(nested));
        row.filter(|(key, _)| !is_nested(key)).map(|(key, value)| Ok((self.table.parse_key(&key)?, value))).transpose()
    }

    pub async fn next(&mut self) -> Outcome<Option<(K, V)>> {
        self.next_or_invalid().await?.map(|(key, value)| Ok((key, value?))).transpose()
    }

    /// Like [`Scan::next`], but a value that is not valid fails by itself, and the scan can go on.
    pub async fn next_or_invalid(&mut self) -> Outcome<Option<(K, Outcome<V>)>> {
        let row = self.rows.next().await?;
        Ok(self.parse(row)?.map(|(key, value)| {
            let value = self.table.load(&key, value, self.geometry);
            (key, value)
        }))
    }

    /// The next key, whatever its value is.
    pub async fn next_key(&mut self) -> Outcome<Option<K>> {
        let row = self.rows.next().await?;
        Ok(self.parse(row)?.map(|(key, _)| key))
    }

    /// Up to `most` more rows.
    pub async fn take(&mut self, most: usize) -> Outcome<Vec<(K, V)>> {
        let mut rows = Vec::new();
        while rows.len() < most
            && let Some(row) = self.next().await?
        {
            rows.push(row);
        }
        Ok(rows)
    }

    pub async fn take_keys(&mut self, most: usize) -> Outcome<Vec<K>> {
        let mut keys = Vec::new();
        while keys.len() < most
            && let Some(key) = self.next_key().await?
        {
            keys.push(key);
        }
        Ok(keys)
    }

    pub async fn all(mut self) -> Outcome<Vec<(K, V)>> {
        self.take(usize::MAX).await
    }

    pub async fn all_keys(mut self) -> Outcome<Vec<K>> {
        self.take_keys(usize::MAX).await
    }
}
