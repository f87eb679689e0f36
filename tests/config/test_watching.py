import asyncio

from fitserve.config.watching import changes_to


def test_a_file_is_followed_through_renames_swapped_links_and_its_absence(tmp_path):
    path, data, draft = tmp_path / "models.yaml", tmp_path / "..data", tmp_path / "draft"

    def publish(text):
        """As Kubernetes updates a ConfigMap."""
        (tmp_path / text).mkdir()
        (tmp_path / text / path.name).write_text(text)
        draft.symlink_to(text)
        draft.replace(data)

    def save_by_rename():
        draft.write_text("renamed")
        draft.replace(path)

    async def contents():
        changes, seen = changes_to(path, b"first"), []
        for change in (lambda: publish("second"), path.unlink, save_by_rename):
            asyncio.get_running_loop().call_later(0.05, change)
            seen.append(await asyncio.wait_for(anext(changes), 10))
        await changes.aclose()
        return seen

    publish("first")
    path.symlink_to(data / path.name)
    assert asyncio.run(contents()) == [b"second", None, b"renamed"]
