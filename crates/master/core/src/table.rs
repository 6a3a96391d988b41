//! Rows found by small typed numbers, so that the allocator never compares strings.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// Names a row until it is removed. The number is then used again.
pub(crate) trait RowKey: Copy {
    fn from_row(row: usize) -> Self;
    fn row(self) -> usize;
}

macro_rules! row_keys {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(u32);

        impl RowKey for $name {
            fn from_row(row: usize) -> Self {
                Self(u32::try_from(row).expect("memory runs out long before the row numbers do"))
            }

            fn row(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

row_keys!(AccountKey, AgentKey, FrameworkKey, DomainKey, DemandId);

impl DemandId {
    /// The ends of a range that takes in every demand.
    pub const FIRST: Self = Self(0);
    pub const LAST: Self = Self(u32::MAX);
}

pub(crate) struct Table<K, T> {
    rows: Vec<Option<T>>,
    vacant: Vec<usize>,
    key: PhantomData<K>,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self { rows: Vec::new(), vacant: Vec::new(), key: PhantomData }
    }
}

impl<K: RowKey, T> Table<K, T> {
    pub fn insert(&mut self, value: T) -> K {
        let row = self.vacant.pop().unwrap_or_else(|| {
            self.rows.push(None);
            self.rows.len() - 1
        });
        self.rows[row] = Some(value);
        K::from_row(row)
    }

    /// The key of the row that is inserted next.
    pub fn next_key(&self) -> K {
        K::from_row(self.vacant.last().copied().unwrap_or(self.rows.len()))
    }

    pub fn remove(&mut self, key: K) -> T {
        self.vacant.push(key.row());
        self.rows[key.row()].take().expect("a row is removed once")
    }

    pub fn get(&self, key: K) -> Option<&T> {
        self.rows.get(key.row())?.as_ref()
    }

    pub fn len(&self) -> usize {
        self.rows.len() - self.vacant.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        let rows = self.rows.iter().enumerate();
        rows.filter_map(|(row, value)| Some((K::from_row(row), value.as_ref()?)))
    }
}

impl<K: RowKey, T> Index<K> for Table<K, T> {
    type Output = T;

    fn index(&self, key: K) -> &T {
        self.get(key).expect("a key is forgotten when its row is removed")
    }
}

impl<K: RowKey, T> IndexMut<K> for Table<K, T> {
    fn index_mut(&mut self, key: K) -> &mut T {
        self.rows[key.row()].as_mut().expect("a key is forgotten when its row is removed")
    }
}

/// An extra value for each row of some table: the default until it is written.
#[derive(Default)]
pub(crate) struct Column<T> {
    values: Vec<T>,
    unwritten: T,
}

impl<K: RowKey, T> Index<K> for Column<T> {
    type Output = T;

    fn index(&self, key: K) -> &T {
        self.values.get(key.row()).unwrap_or(&self.unwritten)
    }
}

impl<K: RowKey, T: Default> IndexMut<K> for Column<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: K) -> &mut T {
        #[cold]
        fn grow<T: Default>(values: &mut Vec<T>, rows: usize) {
            values.resize_with(rows, T::default);
        }
        if self.values.len() <= key.row() {
            grow(&mut self.values, key.row() + 1);
        }
        &mut self.values[key.row()]
    }
}
