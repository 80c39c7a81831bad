package jit

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Cache is the folder of compiled kernels; the empty string means none. An entry is a SHA-256 of its key
// and contents, then the contents. It appears by a rename, so processes may share the folder. A damaged
// entry is a miss, and a folder that cannot be written only costs time.
type Cache string

func (c Cache) path(key string) string { return filepath.Join(string(c), key+".bin") }

func (c Cache) get(key string) ([]byte, bool) {
	if c == "" {
		return nil, false
	}
	entry, err := os.ReadFile(c.path(key))
	if err != nil || len(entry) <= sha256.Size {
		return nil, false
	}
	contents := entry[sha256.Size:]
	return contents, bytes.Equal(entry[:sha256.Size], checksum(key, contents))
}

func (c Cache) put(key string, contents []byte) {
	if c == "" || os.MkdirAll(string(c), 0o700) != nil {
		return
	}
	file, err := os.CreateTemp(string(c), "*.tmp")
	if err != nil {
		return
	}
	_, err = file.Write(append(checksum(key, contents), contents...))
	if errors.Join(err, file.Close()) != nil || os.Rename(file.Name(), c.path(key)) != nil {
		_ = os.Remove(file.Name()) // nothing reads a leftover
	}
}

func checksum(key string, contents []byte) []byte {
	sum := sha256.Sum256(append([]byte(key), contents...))
	return sum[:]
}

// digest hashes a list of strings so that different lists never run together.
func digest(parts []string) string {
	var joined []byte
	for _, part := range parts {
		joined = fmt.Appendf(joined, "%d:%s", len(part), part)
	}
	sum := sha256.Sum256(joined)
	return hex.EncodeToString(sum[:])
}
