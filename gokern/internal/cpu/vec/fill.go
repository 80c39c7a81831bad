package vec

import "unsafe"

// Fill sets dst to copies of an element of 1, 2, 4 or 8 bytes.
func Fill(dst []byte, element unsafe.Pointer, size int64) {
	const vectorBytes = 32
	if simd.fill == nil || len(dst) < vectorBytes {
		for filled := copy(dst, View[byte](element, int(size))); filled < len(dst); filled *= 2 {
			copy(dst[filled:], dst[:filled])
		}
		return
	}
	var pattern uint64
	switch size {
	case 1:
		pattern = uint64(*(*uint8)(element)) * 0x0101_0101_0101_0101
	case 2:
		pattern = uint64(*(*uint16)(element)) * 0x0001_0001_0001_0001
	case 4:
		pattern = uint64(*(*uint32)(element)) * 0x0000_0001_0000_0001
	default:
		pattern = *(*uint64)(element)
	}
	simd.fill(address(dst), len(dst), pattern)
}
