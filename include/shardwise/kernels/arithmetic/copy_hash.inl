// The hash that tells whether copies of a tensor are bit-equal. Written once for scalars and vectors.
//
// It is the sum, modulo 2^32, of one term for each word of the tensor, so any division of the work gives the same one.
// A word is an element, or half of an f64 element.

/// A word's key is `golden_ratio_32` times the sum of its index and the tensor's seed. Zeros add nothing, so
/// padding does no harm.
SHARDWISE_KERNEL Uints hash_term(Uints word, Uints key) {
  Uints x = (word + key) * 0x85ebca6bU;
  x = (x ^ (x >> 16)) * 0xc2b2ae35U;
  return word == 0 ? Uints{} : x ^ (x >> 15);
}
