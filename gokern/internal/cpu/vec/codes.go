package vec

import (
	"encoding/binary"
	"unsafe"
)

// CodeLine is the length of the lines that [Dequantize] takes.
const CodeLine = 64

// Dequantize sets dst[i] = (codes[i] - zeros[j]) * scales[j], where j is the place in a line. It takes whole lines.
func Dequantize[T Float](dst []T, codes []uint8, zeros, scales *[CodeLine]T) {
	codes = codes[:len(dst)]
	if routine := simd.dequantize[TypeOf[T]()]; routine != nil && len(dst) >= CodeLine {
		routine(address(dst), address(codes), unsafe.Pointer(zeros), unsafe.Pointer(scales), len(dst)/CodeLine)
		return
	}
	for i, code := range codes {
		dst[i] = (T(code) - zeros[i%CodeLine]) * scales[i%CodeLine]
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
