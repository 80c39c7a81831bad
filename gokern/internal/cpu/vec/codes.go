package vec

import (
	"encoding/binary"
	"unsafe"
)

// CodeLine is the length of the lines that [Dequantize] takes.
const CodeLine = 64

// Dequantize sets line i of dst to (code - zero) * scale, for the line of codes at starts[i]. No start is beyond the last line.
func Dequantize[T Float](dst []T, codes []uint8, starts []int64, zeros, scales *[CodeLine]T) {
	dst = dst[:len(starts)*CodeLine]
	if routine := simd.dequantize[TypeOf[T]()]; routine != nil && len(starts) > 0 {
		routine(address(dst), address(codes), unsafe.Pointer(zeros), unsafe.Pointer(scales), address(starts), len(starts))
		return
	}
	for i, start := range starts {
		line := (*[CodeLine]T)(dst[i*CodeLine:])
		for j, code := range (*[CodeLine]uint8)(codes[start:]) {
			line[j] = (T(code) - zeros[j]) * scales[j]
		}
	}
}

// SplitNibbles gives each nibble of src a byte, the low one first. Those of the even bytes go to even, and the rest to odd.
// The length is a multiple of [CodeLine].
func SplitNibbles(even, odd, src []uint8) {
	const first, third = 0x000f_000f_000f_000f, 0x0f00_0f00_0f00_0f00
	even, odd = even[:len(src)], odd[:len(src)]
	for i := bulk2(simd.splitNibbles, even, odd, src); i < len(src); i += 8 {
		v := binary.LittleEndian.Uint64(src[i:])
		binary.LittleEndian.PutUint64(even[i:], v&first|v<<4&third)
		binary.LittleEndian.PutUint64(odd[i:], v>>8&first|v>>4&third)
	}
}
