package sorting

import (
	"unsafe"

	"gokern/gokern/internal/tensor"
)

// word holds an element's bits, its key, or its place.
type word interface {
	uint8 | uint16 | uint32 | uint64
}

// keys turns elements into unsigned keys that ascend in the order that is wanted.
type keys[K word] struct {
	sign     K // zero for an unsigned type
	infinity K // zero for an integer
	flip     K // all ones to descend
}

func newKeys[K word](t tensor.DType, descending bool) (k keys[K]) {
	if t != tensor.Uint8 {
		k.sign = ^(^K(0) >> 1)
	}
	k.infinity = K(infinities[t])
	if descending {
		k.flip = ^K(0)
	}
	return k
}

var infinities = map[tensor.DType]uint64{
	tensor.Float16: 0x7c00, tensor.BFloat16: 0x7f80, tensor.Float32: 0xff << 23, tensor.Float64: 0x7ff << 52,
}

// of counts a float's magnitude up or down from the middle, so both zeros have one key. All NaNs have the greatest.
func (k keys[K]) of(bits K) K {
	if k.infinity == 0 {
		return bits ^ k.sign ^ k.flip
	}
	magnitude := bits &^ k.sign
	if magnitude > k.infinity {
		return ^k.flip
	}
	negative := -(bits >> (8*unsafe.Sizeof(bits) - 1)) // all ones or none, since a branch would be mispredicted
	return (k.sign + (magnitude ^ negative) - negative) ^ k.flip
}
